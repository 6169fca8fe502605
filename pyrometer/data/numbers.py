"""Numbers as people write them: `1,234.5`, `1.234,5`, `$1,200`, `(12)`, `45%`."""

import math
import re
import unicodedata
from collections.abc import Iterable
from typing import Literal

Mark = Literal[".", ","]
MARKS: tuple[Mark, Mark] = (".", ",")

# What stands for "no value" among numbers or dates. Among categories these are names like any other.
BLANKS = frozenset(
    {"", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "nil", "-", "--", "–", "—", "?", "."}
)

_CURRENCY = re.compile(r" ?(?:(?:US|[ACR])?[$€£¥₹₩]|USD|EUR|GBP|CNY|RMB|CHF|元) ?")
_GROUPS = {".": "[, ']", ",": "[. ']"}
_DIGITS = {
    mark: re.compile(
        rf"[+-]?(?=[{mark}]?\d)(?:\d*|[1-9]\d{{0,2}}(?:{group}\d\d)*(?:{group}\d{{3}})+)(?:[{mark}]\d*)?(?:[eE][+-]?\d+)?",
        re.ASCII,
    )
    for mark, group in _GROUPS.items()
}


def is_blank(text: str) -> bool:
    return text.strip().casefold() in BLANKS


def parse_number(text: str, mark: Mark = ".") -> float | None:
    """The value of `text` with `mark` as its decimal mark: NaN if blank, None if it is no number."""
    text = unicodedata.normalize("NFKC", text).replace("−", "-").replace("’", "'").strip()
    if is_blank(text):
        return math.nan
    if text.casefold().lstrip("+-") in ("inf", "infinity"):
        return float(text)
    text = _CURRENCY.sub("", text, count=1)
    if text.startswith("(") and text.endswith(")"):
        text = "-" + text[1:-1]
    elif text.endswith("-"):
        text = "-" + text[:-1]
    digits = text.removesuffix("%").rstrip()
    if not _DIGITS[mark].fullmatch(digits):
        return None
    value = float(re.sub(_GROUPS[mark], "", digits).replace(mark, "."))
    return value / 100 if text.endswith("%") else value


def shown_mark(texts: Iterable[str]) -> Mark | None:
    """The decimal mark of the first number that can be read in only one way."""
    for text in texts:
        if "." in text or "," in text:
            readable = [mark for mark in MARKS if parse_number(text, mark) is not None]
            if len(readable) == 1:
                return readable[0]
            if readable and text.startswith(("$", "£")):
                return "."
    return None

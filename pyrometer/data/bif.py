"""Bayesian networks in the Interchange Format (BIF 0.15)."""

import gzip
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pyrometer.data.files import PathLike, reading
from pyrometer.data.network import Network, Node, ordered
from pyrometer.errors import InputError, unknown

MOST_BYTES = 100_000_000
MOST_ENTRIES = 20_000_000  # in all the tables, which a `default` line could make from a few bytes
ROUNDING = 0.02  # how far from 1 a row may sum, as 0.33, 0.33, 0.33 does

_TOKEN = re.compile(
    r"""(?P<skip> \s+ | //[^\n]* | /\*.*?(?:\*/|\Z)
          | (?<![^\s{;]) property \s (?!\s*[{,}|)]) (?:"[^"]*"|[^;"{}])* ; )
      | "(?P<quoted> [^"\n]* )" | (?P<mark> [{}()\[\],;|] ) | (?P<word> (?:(?!//|/\*)[^\s{}()\[\],;|])+ )""",
    re.VERBOSE | re.DOTALL,
)


def read_bif(path: PathLike) -> Network:
    """The network in a `.bif` or `.bif.gz` file."""
    path = Path(path).expanduser()
    with reading(path):
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            raw = file.read(MOST_BYTES + 1)
        if len(raw) > MOST_BYTES:
            raise InputError(f"it holds more than the limit of {MOST_BYTES:,} bytes.")
        try:
            return parse_bif(raw.decode("utf-8-sig"))
        except UnicodeDecodeError:
            raise InputError("it is not UTF-8 text. Save it as UTF-8.") from None


def parse_bif(text: str) -> Network:
    """The network that `text` describes, with each row of probabilities scaled to sum to exactly 1."""
    tokens = _Tokens(text)
    states: dict[str, tuple[str, ...]] = {}
    blocks: dict[str, tuple[tuple[str, ...], list[_Entry]]] = {}
    while tokens.more():
        keyword = tokens.expect("network", "variable", "probability")
        if keyword == "network":
            tokens.words("{")
            tokens.expect("}")
        elif keyword == "variable":
            name = " ".join(tokens.words("{"))
            if name in states:
                raise tokens.error(f"the variable {name!r} is declared twice. Remove one.")
            states[name] = _states(tokens, name)
        else:
            tokens.expect("(")
            name, *parents = tokens.words(")") or [""]
            if name in blocks:
                raise tokens.error(f"{name!r} has two probability blocks. Remove one.")
            blocks[name] = tuple(parents), list(_entries(tokens))
    if not states:
        raise InputError("It declares no variable, so it is not a network in BIF.")
    for name in states.keys() - blocks.keys():
        raise InputError(f"The variable {name!r} has no probability block. Add one.")
    for name, (given, _) in blocks.items():
        for each in {name, *given} - states.keys():
            raise unknown("variable", each, states)
        if len(set(given)) < len(given):
            raise InputError(f"The probability block of {name!r} names a parent twice.")
    if sum(math.prod(len(states[each]) for each in (n, *p)) for n, (p, _) in blocks.items()) > MOST_ENTRIES:
        raise InputError(f"Its tables hold more than the limit of {MOST_ENTRIES:,} probabilities.")
    return ordered({name: _node(name, *blocks[name], states) for name in states})


@dataclass(frozen=True)
class _Entry:
    """A line of a probability block. `key` is "table", "default" or the parents' states."""

    key: str | tuple[str, ...]
    values: list[float]
    line: int


class _Tokens:
    def __init__(self, text: str) -> None:
        self.line, self.place = 1, 0
        self.tokens: list[tuple[str, bool, int]] = []  # text, whether it is punctuation, line
        line = 1
        for match in _TOKEN.finditer(text.replace("\r\n", "\n").replace("\r", "\n")):
            if match.lastgroup == "skip":
                line += match[0].count("\n")
            else:
                self.tokens.append((match[match.lastgroup or 0], match.lastgroup == "mark", line))

    def more(self) -> bool:
        return self.place < len(self.tokens)

    def take(self) -> tuple[str, bool]:
        if not self.more():
            raise self.error("the file ends inside a block. It may have been cut off.")
        text, mark, self.line = self.tokens[self.place]
        self.place += 1
        return text, mark

    def expect(self, *wanted: str) -> str:
        text, _ = self.take()
        if text.lower() not in wanted:
            raise self.error(f"expected {' or '.join(map(repr, wanted))} but found {text[:40]!r}.")
        return text.lower()

    def words(self, end: str, phrases: bool = False) -> list[str]:
        """The words before `end`. With `phrases`, those between two commas make one name."""
        parts: list[list[str]] = [[]]
        while (token := self.take()) != (end, True):
            text, mark = token
            if not mark:
                parts[-1].append(text)
            elif text in ",|":
                parts.append([])
            else:
                raise self.error(f"expected {end!r} but found {text!r}.")
        if phrases and len(parts) > 1:
            return [" ".join(part) for part in parts if part]
        return [word for part in parts for word in part]

    def numbers(self) -> list[float]:
        words = self.words(";")
        try:
            return [float(word) for word in words]
        except ValueError as error:
            raise self.error(f"{error}. Write probabilities as in 0.25, and end each row with ';'.") from None

    def error(self, message: str) -> InputError:
        return InputError(f"Line {self.line}: {message}")


def _states(tokens: _Tokens, name: str) -> tuple[str, ...]:
    for word in ("type", "discrete", "["):
        tokens.expect(word)
    count = " ".join(tokens.words("]"))
    tokens.expect("{")
    states = tokens.words("}", phrases=True)
    if not states or count != str(len(states)) or len(set(states)) < len(states):
        raise tokens.error(f"{name!r} declares {count} distinct states but lists {states}.")
    if tokens.expect(";", "}") == ";":
        tokens.expect("}")
    return tuple(states)


def _entries(tokens: _Tokens) -> Iterator[_Entry]:
    tokens.expect("{")
    while (start := tokens.expect("(", "table", "default", "}")) != "}":
        key = tuple(tokens.words(")", phrases=True)) if start == "(" else start
        yield _Entry(key, tokens.numbers(), tokens.line)


def _node(name: str, parents: tuple[str, ...], entries: list[_Entry], states: dict[str, tuple[str, ...]]) -> Node:
    size, shape = len(states[name]), tuple(len(states[parent]) for parent in parents)
    table, given = np.full((*shape, size), np.nan), np.zeros(shape, bool)
    for entry in sorted(entries, key=lambda entry: entry.key == "default"):
        where = f"Line {entry.line}, in the table of {name!r}"
        wanted = table.size if entry.key == "table" else size
        if len(entry.values) != wanted:
            raise InputError(f"{where}: expected {wanted} probabilities but found {len(entry.values)}.")
        values = np.array(entry.values).reshape(size, -1).T  # a `table` runs through the node's own states last
        if not ((values >= 0).all() and (abs(values.sum(1) - 1) <= ROUNDING).all()):
            raise InputError(f"{where}: the probabilities of its states must be at least 0 and sum to 1.")
        if entry.key == "default":
            table[~given], given[...] = values[0], True
            continue
        index = () if entry.key == "table" else _row(tuple(entry.key), parents, states, where)
        if given[index].any():
            raise InputError(f"{where}: this row is given twice. Remove one.")
        table[index], given[index] = values.reshape(table[index].shape), True
    if not given.all():
        row = ", ".join(states[p][i] for p, i in zip(parents, np.argwhere(~given)[0], strict=True))
        raise InputError(f"The table of {name!r} has no row for ({row}). Add it, or a `default` row.")
    return Node(states[name], parents, table / table.sum(-1, keepdims=True))


def _row(
    key: tuple[str, ...], parents: tuple[str, ...], states: dict[str, tuple[str, ...]], where: str
) -> tuple[int, ...]:
    if len(parents) == 1:
        key = (" ".join(key),)
    if len(key) != len(parents):
        raise InputError(f"{where}: expected a state for each of {len(parents)} parents but found {len(key)}.")
    for parent, state in zip(parents, key, strict=True):
        if state not in states[parent]:
            raise InputError(f"{where}: {unknown(f'state of {parent}', state, states[parent])}")
    return tuple(states[parent].index(state) for parent, state in zip(parents, key, strict=True))

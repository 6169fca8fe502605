"""The table of rules.

A rule takes the lowering, the call's first output and the call's arguments. It returns the outputs, or None to
leave the call to torch. Views arrive resolved, unless the rule is marked `raw`.
"""

from collections.abc import Callable
from typing import Any

Rule = Callable[..., Any]
RULES: dict[str, tuple[Rule, bool]] = {}


def rule(*names: str, raw: bool = False) -> Callable[[Rule], Rule]:
    def register(fn: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, (fn, raw)))
        return fn

    return register

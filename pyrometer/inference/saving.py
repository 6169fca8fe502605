"""A fit as one file. Code is never stored: a model, guide or energy of the user's own is saved as None."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any

from pyrometer.data.archive import read_archive, write_archive
from pyrometer.data.files import PathLike
from pyrometer.data.records import is_stored, stored
from pyrometer.errors import InputError, Unsupported, unknown
from pyrometer.inference.method import Context, Outcome
from pyrometer.inference.problem import Problem
from pyrometer.inference.workflow.memory import Memory

_KEPT = ("diagnostics", "method", "scenario", "seconds", "check_seconds", "tier", "reason", "params")


@stored("own_method")
@dataclass(frozen=True)
class OwnMethod:
    """What a saved fit keeps of a method that is the user's own code."""

    name: str

    def run(self, problem: Problem, context: Context) -> Outcome:
        raise Unsupported(f"A saved fit holds no code, so {self.name} cannot run again. Fit afresh with it.")


def save_fit(fit: Any, path: PathLike) -> None:
    tree = {name: getattr(fit, name) for name in _KEPT}
    if not is_stored(fit.method) or callable(getattr(getattr(fit.method, "method", fit.method), "guide", None)):
        tree["method"] = OwnMethod(fit.method.name)
    tree |= {"posterior": fit.posterior.storable(), "seed": fit.context.seed, "engine": fit.context.engine}
    tree |= {"roster": fit.memory.roster, "absorbing": fit.context.absorbing}
    write_archive(path, "fit", tree, needs=fit.scenario.name if fit.scenario else None)


def saved_fields(path: PathLike, import_scenario: Callable[[str], Any], code: dict[str, Any]) -> dict[str, Any]:
    """The fields of the `Fit` in a file. `code` gives a scenario's functions back to it, by option name."""
    tree = read_archive(path, "fit", import_scenario)
    if not isinstance(tree, dict) or tree.keys() - {"roster", "absorbing"} != {*_KEPT, "posterior", "seed", "engine"}:
        raise InputError(f"{path} is damaged: it does not hold all of a fit.")
    known = [field.name for field in fields(tree["scenario"]) if field.repr] if tree["scenario"] else []
    for name in code.keys() - set(known):
        raise unknown("option", name, ["model", *known])
    tree["scenario"] = replace(tree["scenario"], **code) if code else tree["scenario"]
    tree["context"] = Context(seed=tree.pop("seed"), engine=tree.pop("engine"), absorbing=tree.pop("absorbing", False))
    tree["memory"] = Memory(tree.pop("roster", None))
    return tree

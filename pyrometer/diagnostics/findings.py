"""What the checks on a fit found."""

from dataclasses import dataclass, field, replace

import numpy as np

from pyrometer.data.records import stored


@stored("finding")
@dataclass(frozen=True, eq=False, repr=False)
class Finding(str):
    """The sentence of a failed check, with a `code` that stays the same however the sentence is worded."""

    sentence: str
    code: str

    def __new__(cls, sentence: str, code: str) -> "Finding":
        return super().__new__(cls, sentence)

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        return Finding, (self.sentence, self.code)


@stored("diagnostics")
@dataclass(frozen=True)
class Diagnostics:
    """The result of some checks. Results add up: `convergence + divergences`.

    problems: a sentence for each check that failed or could not be made, with what to try. Each has a `code`,
        which is "other" for one that was given as plain text.
    notes: sentences worth knowing that do not make the fit wrong, such as collinear columns.
    figures: named numbers, such as `r_hat`, `ess_bulk`, `divergences`, `elbo` and `k_hat`.
    traces: named histories, such as `elbo` by step, or `diverging` by chain and draw.
    """

    problems: tuple[Finding, ...] = ()
    notes: tuple[str, ...] = ()
    figures: dict[str, float] = field(default_factory=dict)
    traces: dict[str, np.ndarray] = field(default_factory=dict)

    def __post_init__(self) -> None:
        coded = tuple(each if isinstance(each, Finding) else Finding(each, "other") for each in self.problems)
        object.__setattr__(self, "problems", coded)

    @property
    def ok(self) -> bool:
        return not self.problems

    @property
    def codes(self) -> set[str]:
        return {each.code for each in self.problems}

    def without(self, *codes: str) -> "Diagnostics":
        """Without the problems of these kinds, for when a better check takes their place."""
        return replace(self, problems=tuple(each for each in self.problems if each.code not in codes))

    def __add__(self, other: "Diagnostics") -> "Diagnostics":
        return Diagnostics(
            self.problems + other.problems,
            self.notes + other.notes,
            self.figures | other.figures,
            self.traces | other.traces,
        )

    def __repr__(self) -> str:
        figures = ", ".join(f"{name} {value:.5g}" for name, value in self.figures.items())
        lines = [("ok" if self.ok else "not ok") + (f" ({figures})" if figures else "")]
        lines += [f"  problem: {problem}" for problem in self.problems]
        lines += [f"  note: {note}" for note in self.notes]
        return "\n".join(lines)


def check(passed: object, code: str, problem: str) -> Diagnostics:
    """`problem`, unless `passed`. State the passing condition, so that a NaN fails."""
    return Diagnostics() if passed else Diagnostics(problems=(Finding(problem, code),))

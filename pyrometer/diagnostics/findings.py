"""What the checks on a fit found."""

from dataclasses import dataclass, field

import numpy as np

from pyrometer.data.records import stored


@stored("diagnostics")
@dataclass(frozen=True)
class Diagnostics:
    """The result of some checks. Results add up: `convergence + divergences`.

    problems: a sentence for each check that failed or could not be made, with what to try.
    notes: sentences worth knowing that do not make the fit wrong, such as collinear columns.
    figures: named numbers, such as `r_hat`, `ess_bulk`, `divergences`, `elbo` and `k_hat`.
    traces: named histories, such as `elbo` by step, or `diverging` by chain and draw.
    """

    problems: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    figures: dict[str, float] = field(default_factory=dict)
    traces: dict[str, np.ndarray] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        return not self.problems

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


def check(passed: object, problem: str) -> Diagnostics:
    """`problem`, unless `passed`. State the passing condition, so that a NaN fails."""
    return Diagnostics() if passed else Diagnostics(problems=(problem,))

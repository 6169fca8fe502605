"""A kept trace serves the same function on new data, and never any other."""

import re
import struct
from collections.abc import Callable
from pathlib import Path

import pytest
import torch
from torch import Tensor

from pyrometer.inference.engine import Reusable, batched
from pyrometer.inference.engine.reuse import reusable
from tests.inference.engine import recursions
from tests.inference.engine.test_loops import Loop, points, series, with_gradient

SETTINGS = {"cap": 50.0}


@pytest.fixture(autouse=True)
def cache(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Path:
    monkeypatch.setenv("PYROMETER_CACHE", str(tmp_path))
    monkeypatch.setattr(reusable, "edition", lambda: "fixed")
    return tmp_path


def fitted(loop: Loop, y: Tensor) -> Reusable:
    """It must give the function's own results, also far from where it was probed."""
    fn = with_gradient(loop, y)
    engine = Reusable(fn)
    for at in (points().T, 150 * points().T):
        torch.testing.assert_close(engine(at).value, torch.stack([fn(x) for x in at]), equal_nan=True)
    return engine


def capped(cap: Callable[[], float | Tensor]) -> Loop:
    """The cap is beyond the probes' reach, so only the transcript can tell one from another."""

    def loop(x: Tensor, y: Tensor) -> Tensor:
        level = x[0]
        for each in y:
            level = (level / 2 + x[1] + each).clamp(max=cap())
        return level

    return loop


@pytest.mark.parametrize(
    "name", ["arma", "garch", "lags", "windows", "rnn", "preallocated", "preallocated_rows", "forward_algorithm"]
)
def test_new_data_needs_no_new_trace(name: str, monkeypatch: pytest.MonkeyPatch) -> None:
    loop, at, other = getattr(recursions, name), points().T, series(70).flip(0) * 1.5
    first = Reusable(with_gradient(loop, other))
    cold = first(at).value
    assert (first.tier, first.is_reused) == ("compiled", False)
    for module in (batched, reusable):
        monkeypatch.setattr(module, "trace", None)
    for y in (series(70), other):
        engine, fn = Reusable(with_gradient(loop, y)), with_gradient(loop, y)
        warm = engine(at).value
        assert engine.is_reused
        torch.testing.assert_close(warm, torch.stack([fn(x) for x in at]))
    assert torch.equal(warm, cold)


def test_other_shapes_and_layouts_are_traced_anew() -> None:
    loop = capped(lambda: 50.0)
    assert [fitted(loop, y).is_reused for y in (series(90), series(91), series(180)[::2], -series(90))] == [0, 0, 0, 1]


def test_a_changed_global_is_seen(monkeypatch: pytest.MonkeyPatch) -> None:
    loop = capped(lambda: SETTINGS["cap"])
    assert [fitted(loop, series(90)).is_reused for _ in range(2)] == [False, True]
    monkeypatch.setitem(SETTINGS, "cap", 20.0)
    assert not fitted(loop, series(90)).is_reused


def test_a_changed_tensor_in_a_closure_is_read_again() -> None:
    cap = torch.tensor(50.0, dtype=torch.float64)
    loop = capped(lambda: cap)
    fitted(loop, series(90))
    cap.fill_(20)
    assert fitted(loop, series(90)).is_reused


def test_data_that_torch_reads_as_a_number_is_compared() -> None:
    def with_cap(cap: Tensor) -> Loop:
        return lambda x, y: torch.add(capped(lambda: 50.0)(x, y), (x[2] - 9).relu(), alpha=cap)

    reused = [fitted(with_cap(torch.tensor(cap)), series(90)).is_reused for cap in (2.0, 2.0, 3.0)]
    assert reused == [False, True, False]


def test_changed_code_is_seen() -> None:
    loop = capped(lambda: 50.0)
    fitted(lambda x, y: loop(x, y) + (x[2] - 9).relu(), series(90))
    assert not fitted(lambda x, y: loop(x, y) + (x[3] - 9).relu(), series(90)).is_reused
    assert not fitted(lambda x, y: loop(x, y) - (x[2] - 9).relu(), series(90)).is_reused


def test_a_branch_on_data_is_followed() -> None:
    def loop(x: Tensor, y: Tensor) -> Tensor:
        level = x[0]
        for each in y:
            level = (level / 2 + x[1]).clamp(max=50.0 if each > 0 else 20.0) + each
        return level

    assert [fitted(loop, y).is_reused for y in (series(90), 2 * series(90), -series(90))] == [False, True, False]


def test_indices_that_were_merged_must_still_be_equal() -> None:
    def picking(picks: list[Tensor]) -> Loop:
        return lambda x, y: capped(lambda: 50.0)(x, y) + sum((x - 9).relu()[each].sum() for each in picks)

    rows = [[[2, 3], [2, 3]], [[4, 5], [4, 5]], [[2, 3], [4, 5]]]
    reused = [fitted(picking([torch.tensor(each) for each in picks]), series(90)).is_reused for picks in rows]
    assert reused == [False, True, False]


def test_a_buffer_that_was_zero_must_still_be() -> None:
    def starting(start: Tensor) -> Loop:
        def loop(x: Tensor, y: Tensor) -> Tensor:
            padded = start.clone()
            padded[3] = x[2]
            return capped(lambda: 50.0)(x, y) + ((x + padded) - 30).relu()

        return loop

    starts = [torch.full([12], each, dtype=torch.float64) for each in (0, 0, 1)]
    assert [fitted(starting(each), series(90)).is_reused for each in starts] == [False, True, False]


def test_a_backward_pass_in_python_is_never_kept() -> None:
    def through(cap: float) -> Loop:
        class Clipped(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: (ctx.save_for_backward(x), x * 1)[1])
            backward = staticmethod(lambda ctx, grad: grad * (ctx.saved_tensors[0] < cap))

        return lambda x, y: capped(lambda: 50.0)(Clipped.apply(x), y)

    assert [fitted(through(cap), series(90)).is_reused for cap in (50, 20)] == [False, False]


def test_a_call_that_no_transcript_shows_is_never_kept() -> None:
    def unseen(cap: float) -> Loop:
        def loop(x: Tensor, y: Tensor) -> Tensor:
            with torch._C.DisableTorchFunction():
                x = x.clamp(max=cap)
            return capped(lambda: 50.0)(x, y)

        return loop

    assert [fitted(unseen(cap), series(90)).is_reused for cap in (50, 20)] == [False, False]


def test_a_handler_that_was_added_is_seen() -> None:
    def bare(x: Tensor, y: Tensor) -> Tensor:
        return capped(lambda: 50.0)(x, y) + torch.linalg.cholesky(9 + x[2].reshape(1, 1)).sum()

    def handled(x: Tensor, y: Tensor) -> Tensor:
        try:
            return bare(x, y)
        except torch.linalg.LinAlgError:
            return x[0]

    Reusable(with_gradient(bare, series(90)))(points().T)
    assert not fitted(handled, series(90)).is_reused


def test_a_kept_trace_that_fails_its_probes_is_replaced(cache: Path) -> None:
    def loop(x: Tensor, y: Tensor) -> Tensor:
        return capped(lambda: 50.0)(x, y) * 1.375

    fitted(loop, series(90))
    number, wrong = struct.pack(">d", 1.375), struct.pack(">d", 1.5)
    [path] = [each for each in cache.iterdir() if number in each.read_bytes()]
    content = path.read_bytes()[32:].replace(number, wrong)
    path.write_bytes(reusable.sha256(content).digest() + content)
    engines = [fitted(loop, series(90)) for _ in range(2)]
    assert [(each.tier, each.reason, each.is_reused) for each in engines] == [("compiled", "", 0), ("compiled", "", 1)]


@pytest.mark.parametrize("loop", [recursions.arma, recursions.garch, recursions.plain_numbers])
def test_no_file_holds_the_data(loop: Loop, cache: Path) -> None:
    y = series(90)
    Reusable(with_gradient(loop, y))(points().T)
    numbers = [re.escape(struct.pack(order, each)) for each in y[10:-10].tolist() for order in ("<d", ">d")]
    assert not any(re.search(b"|".join(numbers), path.read_bytes()) for path in cache.iterdir())

"""Where torch raises for a chain's values, no tier gives a number."""

from contextlib import suppress
from math import inf, nan

import pyro
import pyro.distributions as dist
import pytest
import torch
import torch.nn.functional as F

import pyrometer as pmr
from pyrometer.errors import InputError
from pyrometer.inference.engine import Batched, Packed, Routine

TIERS = {"auto": "compiled", "traced": "traced", "plain": "plain"}
TABLE = torch.tensor([1.0, 2.0, 4.0, 8.0], dtype=torch.float64)
EYE = torch.eye(2, dtype=torch.float64)
engines = pytest.mark.parametrize("engine", TIERS)


def chains(*values):
    return torch.tensor(values, dtype=torch.float64)[:, None]


def correlation(r):
    return EYE + r * (1 - EYE)


CHECKED = {
    "index": lambda x: TABLE[x.long()],
    "scalar index": lambda x: TABLE[x[0].long()],
    "bands": lambda x: TABLE[torch.bucketize(x, TABLE)],
    "second index": lambda x: TABLE.expand(9, 4)[torch.arange(9) == 2, x.long()],
    "gather": lambda x: TABLE.gather(0, x.long()),
    "index_select": lambda x: TABLE.index_select(0, x.long()),
    "take": lambda x: TABLE.take(x.long()),
    "embedding": lambda x: F.embedding(x.long(), TABLE[:, None]),
    "one_hot": lambda x: F.one_hot(x.long(), 4),
    "scatter": lambda x: TABLE.scatter(0, x.long(), 0.0),
    "scatter_add_": lambda x: TABLE.clone().scatter_add_(0, x.long(), x),
    "index_put": lambda x: TABLE.index_put([x.long()], x),
    "index_add": lambda x: TABLE.index_add(0, x.long(), x),
    "index_fill": lambda x: TABLE.index_fill(0, x.long(), 0),
    "nll_loss": lambda x: F.nll_loss(TABLE[None], x.long()),
    "an unused lookup": lambda x: (TABLE[x.long()], x)[1],
    "integer division": lambda x: 7 // (x.clamp(-9, 9).long() - 4),
    "cross entropy": lambda x: F.binary_cross_entropy(x / 4, torch.ones_like(x)),
    "cholesky": lambda x: torch.linalg.cholesky(correlation(x / 4)) > 0,
    "upper cholesky": lambda x: torch.linalg.cholesky(correlation(x / 4), upper=True) > 0,
    "check_errors": lambda x: torch.linalg.cholesky_ex(correlation(x / 4), check_errors=True).L > 0,
    "inverse": lambda x: torch.linalg.inv(correlation(x.clamp(-9, 9) / 4)) > 0,
    "validate_args": lambda x: dist.Normal(0.0, x, validate_args=True).scale > 1,
    "quantile": lambda x: TABLE.quantile(x / 4) > 2,
    "one with no guard": lambda x: torch.cat([x, TABLE]).histc(3),
}


@engines
@pytest.mark.parametrize("name", CHECKED)
def test_a_chain_is_nan_just_where_torch_raises(name, engine):
    def fn(x):
        return {"result": CHECKED[name](x).double(), "other": x + 1}

    batched, points = Batched(fn, engine), chains(1.5, 4, 3.5, -1, -4, -5, 1e30, -inf, 0.5)
    batched(chains(9, 0.5, 1.5, 2.5, 3.5, 9))  # neither the first chain nor the last can be relied on
    got, raised = batched(points), 0
    for chain, x in enumerate(points):
        try:
            wanted = fn(x)["result"]
        except (IndexError, RuntimeError, ValueError):
            assert got.flat[:, chain].isnan().all(), x
            raised += 1
        else:
            torch.testing.assert_close(got.result[chain], wanted)
    assert raised
    assert batched.tier == TIERS[engine], batched.reason
    assert batched(chains(nan, 1.5)).other[1] == 2.5


@engines
def test_strict_raises_torchs_own_error_but_not_for_an_idle_chain(engine):
    batched = Batched(CHECKED["index"], engine, strict=True)
    assert batched(chains(0, 1, nan, 3)).value[[0, 1, 3], 0].tolist() == [1, 2, 8]
    with pytest.raises(IndexError, match="index 4 is out of bounds"):
        batched(chains(0, 4, 1))


@engines
def test_plain_runs_the_function_itself_and_lets_it_raise(engine):
    batched = Batched(CHECKED["index"], engine)
    assert batched.plain(chains(3, 1)).value.tolist() == batched(chains(3, 1)).value.tolist() == [[8], [2]]
    with pytest.raises(IndexError):
        batched.plain(chains(1, 4))


@engines
def test_a_first_call_that_faults_everywhere_raises_and_a_later_one_does_not(engine):
    with pytest.raises(IndexError):
        Batched(CHECKED["index"], engine)(chains(4, 5, 6, 7, 8))
    batched = Batched(CHECKED["index"], engine)
    assert batched(chains(4, 1, 6, 7, 8)).value[1] == 2
    assert batched(chains(4, 5)).value.isnan().all()


def test_an_input_error_always_comes_through():
    def fn(x):
        if x > 1:
            raise InputError("too large")
        return x

    with pytest.raises(InputError):
        Batched(fn)(chains(0, 2, 0))


@engines
@pytest.mark.parametrize(
    "info",
    [
        lambda k: torch.linalg.cholesky_ex(k).info,
        lambda k: torch.linalg.cholesky_ex(torch.stack([k, -k])).info > 0,
        lambda k: torch.linalg.cholesky_ex(k).L,
        lambda k: torch.linalg.inv_ex(k).info,
        lambda k: torch.linalg.solve_ex(k, TABLE[:2]).info,
    ],
)
def test_a_factorisation_reports_its_failure(info, engine):
    batched, points = Batched(lambda r: info(correlation(r)), engine), chains(0.1, 0.5, 1, -3, 0.9, 2)
    batched(chains(0.1, 0.2, 0.3))
    torch.testing.assert_close(batched(points).value, torch.stack([info(correlation(r)) for r in points]))
    assert batched.tier == TIERS[engine]


def tried(operation):
    def fn(x):
        try:
            return operation(x).sum().double()
        except (IndexError, RuntimeError, ValueError):
            return -x.sum()

    return fn


def suppressed(x):
    with suppress(IndexError):
        return TABLE[x.long()].sum()
    return -x.sum()


@engines
@pytest.mark.parametrize("first", [0.5, 9])
@pytest.mark.parametrize("name", ["cholesky", "index", "one_hot", "cross entropy", "suppress"])
def test_a_handler_keeps_its_branch(name, first, engine):
    fn = suppressed if name == "suppress" else tried(CHECKED[name])
    batched, points = Batched(fn, engine), chains(1, 9, 2, 7)
    result = batched(chains(first, 1, 2, 3))
    [result], _ = Routine(lambda _, given: (batched(*given),), batched.lanes)((result,), (Packed.of(points),), 1)
    torch.testing.assert_close(result.value, torch.stack([fn(x) for x in points]))
    assert batched.tier == TIERS[engine]


def test_a_handler_cannot_hide_that_a_value_escaped():
    def fn(x):
        try:
            return x * 2 if x > 5 else x
        except Exception:
            return x

    batched = Batched(fn)
    batched(chains(1, 2, 3))
    assert batched(chains(6)).value.item() == 12


@pytest.mark.parametrize("engine", ["auto", "traced"])
@pytest.mark.parametrize(
    "operation",
    [
        torch.linalg.eigvalsh,
        torch.linalg.svdvals,
        torch.linalg.pinv,
        torch.matrix_exp,
        lambda a: torch.linalg.lstsq(a, EYE).solution,
    ],
)
def test_iterative_algebra_survives_idle_and_wild_chains(operation, engine):
    batched = Batched(lambda r: operation(correlation(r)), engine)
    batched(chains(0.1, 0.2, 0.3))
    got = batched(chains(nan, inf, 0.4, -inf, 1e300)).value
    torch.testing.assert_close(got[2], operation(correlation(0.4)))
    assert got[[0, 1, 3]].isnan().all()


def test_a_gpu_is_never_handed_an_index_out_of_range(gpu):
    table = TABLE.to(gpu)
    batched = Batched(lambda x: table[x.long()])
    for _ in range(3):
        got = batched(chains(1, 9, nan, 3).to(gpu)).value.cpu()
    assert batched._program.captures[4]
    assert got[:, 0].nan_to_num(-1).tolist() == [2, -1, -1, 8]


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: (x.long() * 6364136223846793005) % 10,
        lambda x: (x.long() ** 7 + 1) % 10,
        lambda x: (x.int() * x.int() * x.int()) % 10,
        lambda x: (2**60 + torch.arange(4))[x.long() % 4] - 2**60,
        lambda x: (x.long() << 50 | 1) % 10,
    ],
)
def test_integers_too_large_for_a_lane_give_no_other_number(fn):
    points = chains(3, 4001, 999_999)
    batched, strict = Batched(fn), Batched(fn, strict=True)
    for each in (batched, strict):
        each(chains(1, 2, 3))
    got = batched(points).flat.T
    assert ((got == fn(points)) | got.isnan()).all()
    assert torch.equal(strict(points).value, fn(points))
    assert batched.tier != "plain", batched.reason


def test_a_posterior_keeps_the_part_where_its_cholesky_falls_back():
    def model():
        r = pyro.sample("r", dist.Normal(1.0, 0.1))
        try:
            factor = torch.linalg.cholesky(correlation(r))
        except RuntimeError:
            factor = EYE
        pyro.factor("slight", 1e-6 * factor[1, 0])

    fit = pmr.fit(pmr.Problem(model), pmr.NUTS(draws=150, warmup=100, chains=4))
    assert (fit.draws["r"] > 1).mean() == pytest.approx(0.5, abs=0.15)  # four standard errors at an ESS of 180
    assert fit.tier == "compiled"


def test_a_posterior_stays_where_its_cholesky_succeeds():
    def model():
        r = pyro.sample("r", dist.Normal(0.9, 0.2))
        pyro.factor("definite", torch.where(torch.linalg.cholesky_ex(correlation(r)).info > 0, -inf, 0.0))

    fit = pmr.fit(pmr.Problem(model), pmr.NUTS(draws=100, warmup=100))
    assert (fit.tier, 0.97 < fit.draws["r"].max() < 1) == ("compiled", True)

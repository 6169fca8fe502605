"""The generated models' truth, held to plain Pyro and to closed forms; then the verdicts, held to that truth."""

from dataclasses import replace

import numpy as np
import pyro
import pytest
import torch
from pyro import poutine
from pyro.infer import config_enumerate
from scipy import special, stats

from benchmarks.generated import generated
from benchmarks.generated.compose import compose
from benchmarks.generated.density import condition, constrain, log_prior
from benchmarks.generated.design import Design, Membership
from benchmarks.generated.grid import Unsettled, integrate
from benchmarks.generated.judge import judge
from benchmarks.generated.model import Model, arguments
from benchmarks.generated.priors import Fixed, Scalar, Simplex
from benchmarks.generated.trial import RAW_EXCEPTION, TIMED_OUT, WRONG_AND_OK, gist, trial
from benchmarks.generated.truth import LEVELS, Continuous, Discrete, posterior_grid, solve

DESIGNS = range(300)


def in_float64(seed):
    """Torch's own densities reject boolean data, and take the log-gamma of integers in float32."""
    design = compose(np.random.default_rng(seed))
    return replace(design, dtype="float64", target_dtype="int64" if design.family == "Categorical" else "float64")


def draw_locals(design, given, rng):
    """The discrete latents and group effects from their conditional at one point, and their log density there."""
    groups, rows = design.x.shape
    by_group = (groups, 1) if design.layout == "nested" else (groups,)
    index = np.arange(groups)

    def choose(probs):
        chosen = np.argmax(np.log(probs) + rng.gumbel(size=probs.shape), axis=0)
        return chosen, np.log(np.take_along_axis(probs, chosen[None], 0)).sum()

    def given_regime(array):
        return np.broadcast_to(array, np.broadcast_shapes(array.shape, full))[0, regime]

    classes = design.group_class.size if design.group_class else 1
    full = (1, given.regime.size, classes, 1, groups, 1)
    regime, log_density = choose(given.regime.ravel())
    group_class, part = choose(given_regime(given.group_class)[:, 0, :, 0])
    log_density, sites = log_density + part, {}
    if design.regime:
        sites[design.regime.name] = regime if design.regime.name == "change" else float(regime)
    if site := design.group_class:
        sites[site.name] = group_class.reshape(by_group).astype(int if site.law == "Categorical" else float)
    if site := design.row_class:
        chosen, part = choose(given_regime(given.row_class)[group_class, :, index].swapaxes(0, 1))
        chosen = chosen.reshape(rows if design.layout == "flat" else chosen.shape)
        sites[site.name], log_density = chosen.astype(int if site.law == "Categorical" else float), log_density + part
    if given.effect:
        law = given.effect[0](*(given_regime(each)[group_class, 0, index, 0] for each in given.effect[1]))
        effect = law.ppf(rng.uniform(0.3, 0.7, groups))
        sites["effect"], log_density = effect.reshape(by_group), log_density + law.logpdf(effect).sum()
    return sites, log_density


@pytest.mark.parametrize("seed", DESIGNS)
def test_the_truths_density_is_pyros(seed):
    """p(globals, y) · p(locals | globals, y) is the joint only if both the marginal and the conditional are right."""
    design, rng = in_float64(seed), np.random.default_rng(seed)
    start = np.concatenate([parameter.start() for parameter in design.parameters.values()])
    for _ in range(2):
        with np.errstate(divide="ignore", invalid="ignore"):
            values, _ = constrain(design, start + rng.normal(0, 0.3, (1, len(start))))
            given = condition(design, values)
            sites, log_locals = draw_locals(design, given, rng)
        sites |= {name: value[0] for name, value in values.items()}
        model = poutine.condition(Model(design), {name: torch.tensor(np.array(v)) for name, v in sites.items()})
        with pyro.validation_enabled(not design.nans):
            trace = poutine.trace(model).get_trace(*arguments(design))
            # The truth integrates out the rows that obs_mask imputes.
            expected = trace.log_prob_sum(lambda name, _: name != "y_unobserved").item()
        found = (log_prior(design, values) + given.log_likelihood + log_locals).item()
        assert found == pytest.approx(expected, abs=1e-5 + 1e-13 * design.size.sum() * (design.family == "Binomial"))


@pytest.mark.parametrize("seed", DESIGNS[:100])
def test_the_models_broadcast_under_enumeration(seed):
    design = replace(in_float64(seed), masking=None, nans=())
    effect = torch.full((len(design.x), 1) if design.layout == "nested" else (len(design.x),), 0.5).double()
    model = poutine.condition(Model(design), {"effect": effect})
    trace = poutine.trace(poutine.enum(config_enumerate(model), -3))
    with pyro.validation_enabled(False):
        site = trace.get_trace(*arguments(design)).nodes["y"]
        log_prob = site["fn"].log_prob(site["value"])
    sizes = [len(each.probs) if each is design.regime else each.size for each in design.discrete]
    if design.effects == "centred" and design.group_class:  # the class then reaches y only through the effect
        sizes.pop()
    assert log_prob.numel() == design.y.size * np.prod(sizes)


def plain(family, y, size=1.0, natural=False, **changes):
    """Rows that share one mean, whose parameters are those of `changes` that are not features."""
    y = np.atleast_2d(np.array(y, dtype=float))
    absent = dict.fromkeys(["effects", "regime", "group_class", "row_class", "masking", "scale"])
    fields = absent | {name: changes.pop(name) for name in absent if name in changes}
    return Design(
        **fields,
        family=family,
        parameters=changes,
        natural=natural,
        logits=False,
        layout="nested",
        nans=(),
        deterministic=False,
        dtype="float64",
        target_dtype="float64",
        unit=1.0,
        x=np.zeros(y.shape),
        size=np.full(y.shape, size),
        seen=np.ones(y.shape, bool),
        y=y,
    )


def prior(law, *shapes, scale=1.0, plausible=0.5):
    return Scalar(law, shapes, 0.0, scale, plausible, plausible)


CLOSED_FORMS = {
    "normal in tiny units": (
        plain("Normal", [1e-8, 2e-8, 6e-8], intercept=prior("Normal", scale=1e-8, plausible=1e-8), noise=Fixed(1e-8)),
        {"intercept": [stats.norm(2.25e-8, 0.5e-8)]},
    ),
    "scaled gamma-Poisson": (
        plain("Poisson", [3, 0, 5], natural=True, scale=0.5, intercept=prior("Gamma", 2.0)),
        {"intercept": [stats.gamma(6, scale=1 / 2.5)]},
    ),
    "20 events in a billion": (
        plain("Binomial", [20], size=1e9, natural=True, intercept=prior("Beta", 1.0, 1.0, plausible=1e-8)),
        {"intercept": [stats.beta(21, 1e9 - 19)]},
    ),
    "no fourth moment": (
        plain("Exponential", [0.5, 2.5], natural=True, intercept=prior("InverseGamma", 1.5)),
        {"intercept": [stats.invgamma(3.5, scale=4)]},
    ),
    "Dirichlet": (
        plain("Categorical", [0, 0, 2, 0], intercept=Fixed(0.0), shares=Simplex(np.ones(3), np.full(3, 1 / 3))),
        {"shares": [stats.beta(4, 3), stats.beta(1, 6), stats.beta(2, 5)]},
    ),
    "two normal groups": (
        plain("Normal", [[1], [5]], effects="centred", intercept=prior("Normal"), noise=Fixed(1.0), spread=Fixed(1.0)),
        {"intercept": [stats.norm(1.5, 0.5**0.5)], "effect": [stats.norm(m, 0.625**0.5) for m in (1.25, 3.25)]},
    ),
}


@pytest.mark.parametrize("name", CLOSED_FORMS)
def test_the_truth_reproduces_closed_forms(name):
    design, exact = CLOSED_FORMS[name]
    truth = solve(design)
    for site, laws in exact.items():
        for scalar, law in zip(truth[site], laws, strict=True):
            assert scalar.heavy == (name == "no fourth moment")
            assert scalar.mean == pytest.approx(law.mean(), abs=1e-3 * law.std())
            assert scalar.sd == pytest.approx(law.std(), rel=1e-2 if scalar.heavy else 1e-3, abs=0)
            assert scalar.quantiles == pytest.approx(law.ppf(LEVELS), abs=0.03 * law.std())


def test_the_truth_reproduces_an_occupancy_in_closed_form():
    """Beta(2, 1) · (1 - psi + psi / 4) has mass 1/2, of which 1/6 is where the second site is occupied."""
    site = Membership("present", "Bernoulli", None)
    parameters = {"intercept": Fixed(0.5), "present_probs": prior("Beta", 1.0, 1.0)}
    truth = solve(plain("Bernoulli", [[1, 0], [0, 0]], natural=True, group_class=site, **parameters))
    assert [each.probs[1] for each in truth["present"]] == pytest.approx([1, 1 / 3], abs=1e-4)


@pytest.mark.parametrize("seed", range(40))
def test_importance_sampling_finds_no_mass_that_the_grid_missed(seed):
    """The proposal is half around the posterior, and half spread far and wide of the simulated values."""
    design, rng = generated(seed).design, np.random.default_rng(seed)
    grid = posterior_grid(design)
    near = grid.sample(10)
    start = np.concatenate([parameter.start() for parameter in design.parameters.values()])
    halves = [
        stats.multivariate_t(near.mean(0), np.cov(near.T), df=3),
        stats.multivariate_t(start, 2 * np.eye(len(start)), df=3),
    ]
    free = np.concatenate([half.rvs(5000, rng).reshape(5000, -1) for half in halves])
    with np.errstate(all="ignore"):
        values, logs = constrain(design, free)
        logs = logs + log_prior(design, values) + condition(design, values).log_likelihood
    logs = logs - special.logsumexp([half.logpdf(free) for half in halves], axis=0, b=0.5) - grid.log_evidence
    weights = np.exp(np.where(np.isfinite(logs), logs, -np.inf))
    assert weights.mean() == pytest.approx(1, abs=min(4 * stats.sem(weights), 0.15))


def test_the_grid_refuses_an_improper_density():
    with np.errstate(all="ignore"), pytest.raises(Unsettled):
        integrate(lambda free: np.zeros(len(free)), [0.0], [0.0])


def test_a_seed_repeats_and_seeds_differ():
    assert np.array_equal(generated(3).design.y, generated(3).design.y)
    assert len({str(compose(np.random.default_rng(seed))) for seed in range(50)}) == 50


NORMAL = Continuous(0.0, 1.0, 3.0, stats.norm.ppf(LEVELS))
CAUCHY = Continuous(0.0, 1e4, 1e8, stats.cauchy.ppf(LEVELS))
EVEN = (np.arange(1000) + 0.5) / 1000


@pytest.mark.parametrize(
    ("scalar", "draws", "wrong"),
    [
        (NORMAL, stats.norm(0.2, 0.85).ppf(EVEN), False),
        (NORMAL, stats.norm(0.3, 1).ppf(EVEN), True),
        (NORMAL, stats.norm(0, 0.75).ppf(EVEN), True),
        (NORMAL, stats.norm(0, 1.25).ppf(EVEN), True),
        (NORMAL, np.append(stats.norm.ppf(EVEN), np.inf), True),
        (NORMAL, np.append(stats.norm.ppf(EVEN), np.nan), True),
        (CAUCHY, stats.cauchy.ppf(EVEN), False),
        (CAUCHY, stats.norm.ppf(EVEN), True),
        (Discrete(np.array([0.5, 0.5])), EVEN < 0.6, False),
        (Discrete(np.array([0.5, 0.5])), EVEN < 0.65, True),
        (Discrete(np.array([1.0, 0.0])), EVEN < 0.01, False),
        (Discrete(np.array([1.0, 0.0])), EVEN < 0.03, True),
    ],
)
def test_the_judge(scalar, draws, wrong):
    assert [score.wrong for score in judge({"a": [scalar]}, {"a": draws[None]})] == [wrong]


def test_a_site_that_the_draws_lack_is_wrong():
    assert judge({"a": [NORMAL]}, {})[0].wrong


def test_a_fit_is_stopped_at_its_limit():
    assert trial(generated(0), "nuts", 0, limit=0.001)[0]["outcome"] == TIMED_OUT


@pytest.mark.parametrize("method", ["auto", "nuts"])
@pytest.mark.parametrize("seed", range(12))
def test_ok_means_right_and_no_raw_exception_escapes(seed, method):
    record, _ = trial(generated(seed), method, seed, limit=20.0)
    assert record["outcome"] not in (WRONG_AND_OK, RAW_EXCEPTION), f"{gist(record)}\n{record['description']}"


@pytest.mark.parametrize(("seed", "method"), [(205, "nuts"), (496, "nuts"), (496, "full_rank"), (567, "full_rank")])
def test_a_shoulder_a_second_mode_and_a_narrow_bulk_do_not_pass(seed, method):
    assert trial(generated(seed), method, seed, 60)[0]["outcome"] in (
        "right and ok",
        "right and not ok",
        "wrong and not ok",
    )

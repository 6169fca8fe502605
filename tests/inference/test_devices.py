"""`device="cuda"`: on a real GPU where there is one, and otherwise on the stand-in."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import AutoMultivariateNormal, AutoNormal
from pyro.nn import PyroModule, PyroSample

import pyrometer as pmr
from pyrometer.inference.engine import Batched, replay
from pyrometer.inference.method import Context
from pyrometer.inference.target.density import Target, space_of
from tests import zoo
from tests.saved.small import SMALL, answer

pytestmark = pytest.mark.usefixtures("gpu")
real_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="too slow on the stand-in")


def short(guide, **settings):
    return pmr.SVI(guide, **{"steps": 40, "particles": 64, "check": False} | settings)


MANY = {"chains": 64, "draws": 30, "warmup": 40}
CONTRACT = {
    "nuts": (pmr.NUTS(**MANY), zoo.mild_regression),
    "metropolis": (pmr.Metropolis(chains=64, draws=60, thin=4, warmup=300), zoo.mild_regression),
    "sgld": (pmr.SGLD(batch_size=30, **MANY), zoo.mild_regression),
    "no arguments": (pmr.NUTS(**MANY), zoo.nested_uniforms),
    "summed out": (short("normal"), zoo.independent_classes),
    "foreign": (short(AutoMultivariateNormal), zoo.mild_regression),
    "batches": (short("full_rank", batch_size=30, steps=150), zoo.mild_regression),
    **{name: (short(name), zoo.mild_regression) for name in ("full_rank", "low_rank", "mixture", "flow", "laplace")},
    **{name: (short(name, steps=100), zoo.independent_classes) for name in ("gumbel", "amortized")},
}


@pytest.mark.parametrize(("method", "known"), CONTRACT.values(), ids=CONTRACT)
def test_each_method_finds_the_known_posterior(method, known):
    fit = pmr.fit(known().problem, method, device="cuda")
    assert fit.tier == "traced", fit.reason
    known().assert_matched_by(fit, mean=0.25, sd=0.2)


@real_gpu
@pytest.mark.parametrize("method", ["auto", "nuts", "metropolis", "sgld", "full_rank", "mixture", "flow", "laplace"])
def test_each_method_at_its_defaults(method):
    known = zoo.mild_regression()
    known.assert_matched_by(pmr.fit(known.problem, method, device="cuda"), mean=0.15, sd=0.1)


@pytest.mark.parametrize("engine", ["plain", "pyro"])
def test_slower_engines_find_the_mode(engine):
    known = zoo.mild_regression()
    fit = pmr.fit(known.problem, pmr.SVI("map", steps=5, rate=0.001), device="cuda", engine=engine)
    assert fit.tier == engine
    assert fit.posterior.vector.is_cuda
    assert fit.posterior.sample(fit.posterior.sites, 1, 0)["beta"][0].tolist() == pytest.approx(
        known.moments["beta"][0], abs=0.03
    )


def coin(reading):
    pyro.sample("reading", dist.Normal(pyro.sample("heads", dist.Bernoulli(0.3)), 1.0), obs=reading)


@pytest.mark.parametrize("method", [pmr.Exact(), pmr.Gibbs(draws=20)], ids=["exact", "gibbs"])
def test_methods_of_the_cpu_say_so(method, gpu):
    fit = pmr.fit(pmr.Problem(coin, torch.tensor(1.0, device=gpu)), method, device="cuda")
    home = pmr.fit(pmr.Problem(coin, torch.tensor(1.0)), method)
    assert (fit.reason, home.reason) == (f"{method.name} ran on the CPU", "")
    np.testing.assert_array_equal(fit.draws["heads"], home.draws["heads"])


@pytest.mark.parametrize("place", ["cpu", "cuda"])
def test_a_fit_predicts_and_is_saved_wherever_its_arguments_are(place, tmp_path):
    x, y = zoo.mild_regression().problem.args
    problem = pmr.Problem(zoo.regression_model, x.to(place), y.to(place))
    fit = pmr.fit(problem, pmr.NUTS(chains=16, draws=10, warmup=10), device="cuda")
    fit.save(tmp_path / "saved.fit")
    means = fit.draws["beta"] @ x.numpy().T
    for each in (fit, pmr.load(tmp_path / "saved.fit", model=zoo.regression_model)):
        assert (each.predict(x.to(place))["y"] - means).std() == pytest.approx(1, abs=0.05)
    wanted = -((y.numpy() - means) ** 2 + np.log(2 * np.pi)) / 2
    np.testing.assert_allclose(fit.to_arviz().log_likelihood["y"], wanted, rtol=1e-3)


class Linear(PyroModule):
    """The mild regression, with its data, its prior and a parameter all inside a module."""

    def __init__(self, x, y):
        super().__init__()
        self.x, self.y = x, y
        self.beta = PyroSample(dist.Normal(torch.zeros(3), 2.0).to_event(1))
        self.shift = torch.nn.Parameter(torch.zeros(1))

    def forward(self):
        pyro.sample("y", dist.Normal(self.x @ self.beta + self.shift, 1.0).to_event(1), obs=self.y)


def test_a_module_and_its_guide_are_moved_as_copies():
    module = Linear(*zoo.mild_regression().problem.args)
    fit = pmr.fit(pmr.Problem(module), short(AutoNormal(module), steps=60), device="cuda")
    x, y = module.x.numpy(), module.y.numpy()
    assert fit.params["shift"] == pytest.approx((y - x @ fit.posterior.moments("beta")[0]).mean(), abs=0.05)
    assert (module.shift.is_cuda, module.shift.item()) == (False, 0)


def test_data_in_a_closure_must_be_on_the_gpu_already(gpu):
    known = zoo.mild_regression()
    x, y = known.problem.args
    problem = pmr.Problem(lambda: zoo.regression_model(x, y, prior_sd=2.0))
    with pytest.raises(pmr.InputError, match=r"closure .* pass them as arguments"):
        pmr.fit(problem, "nuts", device="cuda")
    x, y = x.to(gpu), y.to(gpu)
    compared = pmr.compare(problem, [short("laplace"), CONTRACT["metropolis"][0]], device="cuda")
    for fit in compared.fits.values():
        known.assert_matched_by(fit, mean=0.25, sd=0.2)


def test_only_the_generators_in_use_are_seeded(monkeypatch):
    monkeypatch.setattr(torch.cuda, "manual_seed_all", lambda seed: pytest.fail("every GPU was seeded"))
    problem, method = zoo.mild_regression().problem, short("normal", steps=5, init_scale=0.1)
    first, again, other = (pmr.fit(problem, method, device="cuda", seed=seed).draws["beta"] for seed in (0, 0, 1))
    np.testing.assert_allclose(first, again, atol=1e-5)
    assert np.abs(first - other).max() > 0.01


@pytest.mark.parametrize("name", [name for name in SMALL if name != "bimodal"])
def test_each_scenario_fits_and_predicts(name):
    small = SMALL[name]
    problem = pmr.scenario(name, small.data(0), **small.options)
    method = small.method
    if isinstance(method, str) and name != "fault_diagnosis":
        method = pmr.SVI("map", steps=2, init_scale=0.1)
    elif name == "tomography":
        method = "map"
    fit = pmr.fit(problem, method, device="cuda")
    assert "device" not in fit.reason
    assert np.isfinite(answer(name, fit).select_dtypes(float).to_numpy()).any(0).all()


@pytest.mark.parametrize("name", ["house_prices", "ctr", "retention", "segments", "bimodal", "gene_expression"])
def test_a_scenario_has_the_density_that_it_has_on_the_cpu(name, gpu):
    problem = pmr.scenario(name, SMALL[name].data(0), **SMALL[name].options)
    here, there = (Target(space_of(problem, each), each) for each in (Context(engine="plain"), Context(device=gpu)))
    wanted = here.starts(2)
    for _ in range(2):  # the second is replayed
        found = there(wanted.position.to(gpu))
        torch.testing.assert_close(found.flat.cpu(), wanted.flat, rtol=1e-4, atol=1e-4)
    assert there.evaluate._program.captures[2]


@pytest.mark.parametrize(
    "fault",
    [
        lambda here, there: here + there,
        lambda here, there: here[there.long()],
        lambda here, there: torch.stack([here[0], there[0]]),
        lambda here, there: dist.Normal(there, here[0]).log_prob(there),
        lambda here, there: np.asarray(there),
        lambda here, there: torch.rand(2, device=there.device, generator=torch.Generator()),
    ],
)
def test_the_gpu_refuses_what_cuda_does(fault, gpu):
    with pytest.raises((RuntimeError, TypeError), match=r"device"):
        fault(torch.ones(2), torch.ones(2, device=gpu))


def with_constants(x):
    y = x * torch.tensor(2.0) + x[torch.tensor([2, 0, 1])]  # torch lets both meet a GPU's tensors
    y[y < 0] = 0.0
    return y + x[torch.tensor([True, False, True])].sum()


def with_a_solver(x):
    return torch.linalg.eigvalsh(x[:, None] * x + x.diag())


@pytest.mark.parametrize(("fn", "captured"), [(with_constants, True), (with_a_solver, False)])
def test_replays_follow_their_inputs(fn, captured, gpu):
    batched, inputs = Batched(fn), torch.randn(4, 5, 3, dtype=torch.float64)
    results = [batched(each.to(gpu)).value for each in inputs]
    assert bool(batched._program.captures.get(5)) == captured
    torch.testing.assert_close(torch.cat(results).cpu(), torch.stack([fn(row) for row in inputs.flatten(0, 1)]))


def test_each_replay_draws_afresh(gpu):
    batched = Batched(lambda x: x + torch.randn_like(x))
    draws = torch.stack([batched(torch.zeros(50, 4, dtype=torch.float64, device=gpu)).value for _ in range(20)])
    assert batched._program.captures[50]
    assert draws.std(0).mean().item() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("rehearsed", [True, False])
def test_a_graph_that_waits_on_the_host_runs_as_it_is(rehearsed, gpu, monkeypatch):
    if not rehearsed and torch.cuda.is_available():
        pytest.skip("a failed capture leaves its memory pool behind in the process")
    batched, x = Batched(torch.exp), torch.ones(2, 3, dtype=torch.float64, device=gpu)
    batched(x)
    traced = batched._program.traced
    batched._program.traced = lambda *given: traced(*given) * given[0][0].sum().item()
    if not rehearsed:
        monkeypatch.setattr(replay, "_rehearse", lambda run: None)
    for _ in range(2):
        assert batched(x).value.cpu().numpy() == pytest.approx(6 * np.e)
    assert batched._program.captures == {2: None}

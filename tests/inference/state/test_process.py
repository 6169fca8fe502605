"""Fits beside the rest of a program: its threads, its later changes, Ctrl-C, and other ranks."""

import pickle
import signal
import sys
import threading
import time
from collections import UserDict, deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

import pyrometer as pmr
from pyrometer import cli
from pyrometer.inference import workers
from pyrometer.inference.comparison import Job, Trial
from pyrometer.inference.method import Context
from pyrometer.inference.state import snapshot
from pyrometer.inference.state.turns import GlobalState
from pyrometer.inference.svi import distributed as ranks
from pyrometer.inference.svi.adam import Adam

QUICK = pmr.SVI("laplace", check=False)
X = torch.linspace(1, 2, 30)


def line(x, y=None):
    slope = pyro.sample("slope", dist.Normal(0.0, 10.0))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(slope * x, 0.1), obs=y)


def test_threads_get_what_they_would_alone():
    def job(slope):
        fit = pmr.fit(pmr.Problem(line, X, slope * X), QUICK)
        return fit.draws["slope"], fit.predict(X[:2])["y"]

    before = GlobalState.now()
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_equal(list(pool.map(job, range(4))), list(map(job, range(4))))
    after = GlobalState.now()
    assert torch.equal(after.generator, before.generator)
    assert (after.handlers, after.validation) == ([], before.validation)
    assert after.plate_lookup.__func__ is before.plate_lookup.__func__


def test_a_prediction_does_not_wait_for_a_fit_nor_disturb_it():
    fit, began, predicted = pmr.fit(pmr.Problem(line, X, 2 * X), QUICK), threading.Event(), threading.Event()

    class Slow:
        name = "slow"

        def run(self, problem, context):
            began.set()
            state, deadline = torch.get_rng_state(), time.time() + 20
            with context.bar("slow") as bar:
                while not predicted.wait(0.01) and time.time() < deadline:
                    bar.update()
            assert predicted.is_set()
            assert torch.equal(torch.get_rng_state(), state)
            return QUICK.run(problem, context)

    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(pmr.fit, fit.problem, Slow())
        began.wait()
        assert fit.predict(torch.ones(1))["y"].mean() == pytest.approx(2, abs=0.05)
        predicted.set()
        slow.result()


def test_a_fit_does_not_see_later_changes():
    x, factor, high, layer = X.clone(), 1.0, torch.tensor(5.0), torch.nn.Linear(1, 1).requires_grad_(False)

    def model(x, y=None):
        slope = pyro.sample("slope", dist.Uniform(0.0, high))
        pyro.sample("y", dist.Normal(factor * slope * x + layer(x[:, None])[:, 0], 0.1).to_event(1), obs=y)

    def results(fit):
        return fit.draws, fit.predict(X), fit.to_arviz()["log_likelihood"]["y"].values

    problem = pmr.Problem(model, x, 2 * x)
    early, late = results(pmr.fit(problem, QUICK)), pmr.fit(problem, QUICK)
    factor = 10.0
    for each in (x, high, layer.weight):
        each *= 3
    np.testing.assert_equal(results(late), early)


def test_any_container_and_a_tensor_with_gradients_are_copied():
    held = deque([1.0]), UserDict({0: 1.0}), bytearray([1]), torch.ones(1, requires_grad=True)
    fit = pmr.fit(pmr.Problem(lambda x, y=None: line(x * sum(each[0] for each in held), y), X, 4 * X), QUICK)
    with torch.no_grad():
        for each in held:
            each[0] = 50
    assert fit.predict(torch.ones(1))["y"].mean() == pytest.approx(4, abs=0.05)


def test_a_change_that_no_copy_could_prevent_is_refused():
    class Settings:
        factor = 1.0

    fit = pmr.fit(pmr.Problem(lambda: line(Settings.factor * X, X)), QUICK)
    Settings.factor = 2.0
    with pytest.raises(pmr.InputError, match="has changed since the fit"):
        fit.to_arviz()


def test_rows_that_are_too_many_to_copy_are_still_remembered(monkeypatch):
    def model(x, y=None):
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(x + pyro.sample("z", dist.Normal(0.0, 9.0)), 0.1), obs=y)

    monkeypatch.setattr(snapshot, "_LARGEST_COPY", 10)
    x = X.clone()
    fit = pmr.fit(pmr.Problem(model, x, X + 5), QUICK)
    assert fit.memory.problem.args[0] is x
    x += 0.5
    assert [fit.predict(each)["z"].mean() for each in (X, x)] == pytest.approx([5, 0], abs=0.2)


def test_a_samplers_fit_still_pickles():
    fit = pmr.fit(pmr.Problem(line, X, X), pmr.NUTS(chains=2, draws=20, warmup=20))
    np.testing.assert_equal(pickle.loads(pickle.dumps(fit)).predict(X), fit.predict(X))


def press(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize("caught", [True, False])
def test_ctrl_c_stops_a_comparison_and_keeps_its_rows(caught, monkeypatch):
    class Pressed:
        name = "pressed"

        def run(self, problem, context):
            monkeypatch.setattr(Adam, "climb", press)
            return pmr.SVI(check=False).run(problem, context) if caught else press()

    comparison = pmr.compare(pmr.Problem(line, X, X), [QUICK, Pressed(), "nuts"])
    assert comparison.interrupted
    assert list(comparison.fits) == ["laplace", "pressed"][: 1 + caught]
    assert comparison.unrun == ("pressed", "nuts")[caught:]
    assert "not run" in repr(comparison)
    assert "Not run" in comparison._repr_html_()


def test_the_command_prints_what_it_has_and_exits_with_130(monkeypatch, capsys):
    monkeypatch.setattr(pmr.NUTS, "run", press)
    assert cli.main(["compare", "bimodal", "--methods", "nuts,normal"]) == 130
    assert "not run" in capsys.readouterr().out


@dataclass(frozen=True)
class Endless:
    began: Path
    name: str = "endless"

    def run(self, problem, context):
        self.began.touch()
        time.sleep(100)


def test_ctrl_c_stops_the_workers(tmp_path):
    def when_begun():
        while not (tmp_path / "began").exists():
            time.sleep(0.05)
        time.sleep(0.3)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=when_begun, daemon=True).start()
    jobs = [Job(pmr.Problem(line, X, X), method, Context(), None) for method in (QUICK, Endless(tmp_path / "began"))]
    finished, stopped = workers._on_processes(1, jobs)
    assert finished.fit.predict(X[:1])["y"].mean() == pytest.approx(1, abs=0.05)
    assert stopped.is_stopped


def test_ray_jobs_use_what_they_reserved(monkeypatch):
    asked = {}

    def remote(**reserved):
        def submit(job, threads):
            asked.update(reserved, device=str(job.context.device), threads=threads)

        return lambda _: SimpleNamespace(remote=submit)

    ray = SimpleNamespace(
        is_initialized=lambda: True,
        nodes=lambda: [{"Alive": True, "Resources": each} for each in ({"CPU": 4.0, "GPU": 2.0}, {"CPU": 64.0})],
        remote=remote,
        wait=lambda futures, **_: (futures, []),
        get=lambda _: Trial(),
    )
    monkeypatch.setitem(sys.modules, "ray", ray)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 16)
    workers.mapper("ray")([Job(pmr.Problem(line, X), QUICK, Context(device=torch.device("cuda:1")), None)])
    assert asked.items() >= {"num_cpus": 4, "threads": 4, "num_gpus": 1, "device": "cuda:0"}.items()


def test_ranks_start_from_the_first_ones_weights(monkeypatch):
    met, sent, own = threading.Barrier(2, timeout=20), {}, threading.local()

    def all_reduce(tensor):
        sent[own.rank] = tensor.clone()
        met.wait()
        tensor.copy_(sent[0] + sent[1])
        met.wait()

    group = {"is_initialized": lambda: True, "get_rank": lambda: own.rank, "get_world_size": lambda: 2}
    monkeypatch.setattr(ranks, "distributed", SimpleNamespace(all_reduce=all_reduce, **group))
    networks = [torch.nn.Sequential(torch.nn.Linear(1, 2).requires_grad_(False), torch.nn.Linear(2, 1)) for _ in "ab"]

    def job(rank):
        network = networks[rank]

        def model(x, y=None):
            pyro.module("last", network[1])
            line(network(x[:, None])[:, 0], y)

        own.rank = rank
        fit = pmr.fit(pmr.Problem(model, X, X), pmr.SVI(distributed=True, steps=50, check=False), seed=rank)
        return fit.predict(X)

    with ThreadPoolExecutor(2) as pool:
        np.testing.assert_equal(*pool.map(job, range(2)))
    assert not torch.equal(networks[0][0].weight, networks[1][0].weight)

import json
import pickle

import numpy as np
import pyro.distributions as dist
import pytest
import torch

from pyrometer.data.network import Node
from pyrometer.data.records import pack, unpack
from pyrometer.decisions.marginals import faults, marginals
from pyrometer.errors import InputError
from pyrometer.inference.gibbs import Gibbs
from pyrometer.inference.method import Context
from pyrometer.inference.runner import run
from pyrometer.models.fault_diagnosis import simulate
from pyrometer.models.fault_diagnosis.scenario import FaultDiagnosis

LOOP = simulate.cooling_loop()


def diagnose(source=LOOP, method=None, **options):
    scenario = FaultDiagnosis(**options)
    problem = scenario.encode(scenario.read(source))
    return run(problem, method or problem.scenario.default_method(), Context())


def error(fit, wanted):
    found = marginals(fit)
    return max(abs(found[node][state] - p) for node, row in wanted.items() for state, p in row.items())


def test_marginals_match_counted_cases():
    cases = simulate.cases(LOOP, 200_000).query("alarm == 'ringing' and pressure == 'high'")
    fit = diagnose(evidence={" Alarm": "RINGING", "pressure": "high"})
    counted = {name: cases[name].value_counts(normalize=True) for name in LOOP}
    assert error(fit, counted) < 4 * 0.5 / np.sqrt(len(cases))
    assert faults(fit).iloc[0].tolist() == ["filter", "clogged", marginals(fit)["filter"]["clogged"]]


def test_published_queries(real_data):
    for query in json.loads((real_data / "bayes_net/exact_marginals.json").read_text()):
        path, evidence = real_data / f"bayes_net/bnlearn/{query['network']}.bif", query["evidence"]
        assert error(diagnose(path, evidence=evidence), query["marginals"]) < 1e-6
        if "PrtIcon" in evidence:
            blocked = diagnose(path, Gibbs(ess=10_000), evidence=evidence)
            assert blocked.diagnostics.ok and error(blocked, query["marginals"]) < 0.02


def test_a_network_too_wide_to_eliminate_goes_to_gibbs():
    random = np.random.default_rng(0)
    network = {f"cause{i}": Node(("a", "b"), (), np.array([0.5, 0.5])) for i in range(32)}
    for i, j in zip(*np.triu_indices(32, 1), strict=True):
        network[f"{i}-{j}"] = Node(("a", "b"), (f"cause{i}", f"cause{j}"), random.dirichlet([9, 9], (2, 2)))
    assert isinstance(FaultDiagnosis().encode(network).scenario.default_method(), Gibbs)


def test_tables_are_learned_from_cases_and_updates():
    flat = {n: Node(v.states, v.parents, np.full_like(v.table, 1 / len(v.states))) for n, v in LOOP.items()}
    cases, evidence = simulate.cases(LOOP, 20_000), {"alarm": "ringing"}
    cases.loc[::7, "flow"] = None
    whole = diagnose(flat, cases=cases, evidence=evidence)
    assert error(whole, marginals(diagnose(evidence=evidence))) < 0.03
    assert error(diagnose(flat, cases=cases[:50], evidence=evidence).update(cases[50:]), marginals(whole)) < 1e-9


def test_a_prior_replaces_a_node():
    fit = diagnose(priors={"seal": dist.Categorical(torch.tensor([0.25, 0.75]))})
    assert marginals(fit)["seal"]["leaking"] == pytest.approx(0.75)


def test_it_can_be_saved_and_sent():
    problem, arrays = FaultDiagnosis().simulate(0), []
    assert unpack(pack(problem.scenario, arrays), arrays).evidence == problem.scenario.evidence
    assert pickle.loads(pickle.dumps(problem)).scenario.evidence["alarm"] == "ringing"


@pytest.mark.parametrize(
    ("evidence", "message"),
    [
        ({"puddle": "no", "power": "off", "vibration": "high"}, "zero to power=off with vibration=high\\."),
        ({"alram": "ringing"}, "Unknown node 'alram'. Did you mean 'alarm'"),
        ({"alarm": "loud"}, "Unknown state of alarm 'loud'.*quiet, ringing"),
        (["alarm"], "must map nodes to states"),
    ],
)
def test_bad_evidence(evidence, message):
    with pytest.raises(InputError, match=message):
        diagnose(evidence=evidence)

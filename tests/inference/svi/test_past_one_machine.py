"""Ray and torchrun, for real, on loopback."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import pyrometer as pmr
from tests import zoo

ROOT = Path(__file__).parents[3]
RANK = """
import json, os, sys, torch
import pyrometer as pmr
from tests import zoo
def fitted(**settings):
    method = pmr.SVI("full_rank", batch_size=5, steps=1500, distributed=True, check=False, **settings)
    return pmr.fit(zoo.mild_regression(20, prior_sd=0.3).problem, method).posterior.moments("beta")
mean, sd = fitted()
checkpoint, windows = sys.argv[1] + ".checkpoint", [None] * 4
try:
    fitted(checkpoint=checkpoint, monitor=lambda guide: windows.pop())
    sys.exit("It was to be broken off.")
except IndexError:
    torch.distributed.barrier()
assert os.path.exists(checkpoint) and (fitted(checkpoint=checkpoint)[0] == mean).all()
json.dump([mean.tolist(), sd.tolist()], open(sys.argv[1] + os.environ["RANK"], "w"))
"""
ON_RAY = """
import sys
import numpy as np, ray
import pyrometer as pmr
from tests import zoo
ray.init(address="local", num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1", log_to_driver=False)
problem, methods = zoo.mild_regression().problem, ["full_rank", zoo.DiesOnce(sys.argv[1])]
spread, serial = pmr.compare(problem, methods, workers="ray"), pmr.compare(problem, methods)
print([np.array_equal(spread.fits[name].draws["beta"], fit.draws["beta"]) for name, fit in serial.fits.items()])
"""


def python(*words, **variables):
    local = {
        "PYTHONPATH": str(ROOT),
        "GLOO_SOCKET_IFNAME": "lo",
        "RAY_USAGE_STATS_ENABLED": "0",
        "OMP_NUM_THREADS": "1",
    }
    local |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # Ray then keeps to loopback
    done = subprocess.run(
        [sys.executable, *map(str, words)], env=os.environ | local | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_two_ranks_match_one_with_the_prior_counted_once(tmp_path):
    """The prior here weighs about as much as the data, so counting it twice would show. Each rank also
    checks that a run broken off and resumed equals an unbroken one.
    """
    (tmp_path / "train.py").write_text(RANK)
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    python(*launch, "--local-addr=127.0.0.1", tmp_path / "train.py", tmp_path / "rank")
    first, second = (json.loads((tmp_path / f"rank{rank}").read_text()) for rank in range(2))
    assert first == second
    known = zoo.mild_regression(20, prior_sd=0.3)
    alone = pmr.fit(known.problem, pmr.SVI("full_rank", batch_size=5, steps=1500, check=False))
    for mean, sd in (known.moments["beta"], alone.posterior.moments("beta")):
        assert (np.abs(first[0] - mean) < 0.15 * sd).all()
        assert first[1] == pytest.approx(sd, rel=0.1)


def test_distributed_needs_torchrun():
    with pytest.raises(pmr.InputError, match="torchrun"):
        pmr.fit(zoo.mild_regression().problem, pmr.SVI(distributed=True))


def test_ray_gives_the_serial_results_and_survives_a_killed_worker(tmp_path):
    pytest.importorskip("ray")
    # Without this file in its home, Ray's head asks cloud metadata services where it is running.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    assert python("-c", ON_RAY, tmp_path / "died", HOME=str(tmp_path)).splitlines()[-1] == "[True, True]"
    assert (tmp_path / "died").exists()

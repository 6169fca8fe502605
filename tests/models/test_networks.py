import pyro
import pytest
import torch
from pyro import poutine

from pyrometer.models.ensemble import held_out
from pyrometer.models.networks import bayesian
from pyrometer.models.rul.model import WeibullLSTM
from pyrometer.models.segmentation.model import UNet


@pytest.mark.parametrize(("kind", "shape"), [(WeibullLSTM, (5, 7, 3)), (UNet, (2, 3, 8, 8))])
def test_each_vectorised_particle_runs_with_its_own_weights(kind, shape):
    network, inputs = kind(3), torch.randn(shape)
    before = {name: each.clone() for name, each in network.state_dict().items()}
    with poutine.trace() as tracer, pyro.plate("particles", 4, dim=-2):
        outputs = bayesian(network, torch.tensor(0.1))(inputs)
    assert len(outputs) == 4
    for particle, output in enumerate(outputs):
        own = kind(3)
        own.load_state_dict({name: tracer.trace.nodes[name]["value"][particle, 0] for name in before})
        torch.testing.assert_close(output, own(inputs))
    torch.testing.assert_close(network.state_dict(), before)


@pytest.mark.parametrize("units", [2, 5, 13])
def test_folds_hold_each_unit_out_once(units):
    assert (sum(held_out(units, number, 3) for number in range(min(units, 5))) == 1).all()

"""Eight schools, written in its centred form: which approximation survives the funnel?"""

import pyro
import pyro.distributions as dist
import torch

import pyrometer as pmr


def schools(effect, error):
    mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = pyro.sample("tau", dist.HalfCauchy(5.0))
    with pyro.plate("schools", len(effect)):
        theta = pyro.sample("theta", dist.Normal(mu, tau))
        pyro.sample("effect", dist.Normal(theta, error), obs=effect)


effect = torch.tensor([28.0, 8, -3, 7, -1, 1, 18, 12])
error = torch.tensor([15.0, 10, 16, 11, 9, 11, 10, 18])
print(pmr.compare(pmr.Problem(schools, effect, error), ["normal", "full_rank", "flow", "nuts"]))

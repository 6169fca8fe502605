"""The kinds of model that Pyro's users bring, written as they write them."""

import pyro
import pyro.distributions as dist
import torch
from pyro.distributions import constraints
from torch import Tensor, nn

from benchmarks.race.simulated import BATCH, CODE, COMPONENTS, GROUPS, HIDDEN, TOPICS, WIDTH


def _normals(name: str, *shape: int) -> Tensor:
    return pyro.sample(name, dist.Normal(0.0, 1.0).expand(shape).to_event(len(shape)))


def grouped(x: Tensor, group: Tensor, y: Tensor) -> None:
    w = _normals("w", x.shape[1])
    intercept = pyro.sample("intercept", dist.Normal(0.0, 2.0))
    scale = pyro.sample("scale", dist.HalfNormal(1.0))
    with pyro.plate("groups", GROUPS):
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Bernoulli(logits=intercept + x @ w + scale * z[group]), obs=y)


def state_space_loop(y: Tensor) -> None:
    drift = pyro.sample("drift", dist.HalfNormal(1.0))
    noise = pyro.sample("noise", dist.HalfNormal(1.0))
    level = torch.tensor(0.0)
    for t in range(len(y)):
        level = pyro.sample(f"level_{t}", dist.Normal(level, drift))
        pyro.sample(f"y_{t}", dist.Normal(level, noise), obs=y[t])


def state_space(y: Tensor) -> None:
    drift = pyro.sample("drift", dist.HalfNormal(1.0))
    noise = pyro.sample("noise", dist.HalfNormal(1.0))
    with pyro.plate("times", len(y)):
        steps = pyro.sample("steps", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(drift * steps.cumsum(-1), noise), obs=y)


def volatility(y: Tensor) -> None:
    start = pyro.sample("start", dist.Normal(0.0, 1.0))
    drift = pyro.sample("drift", dist.Exponential(20.0))
    df = pyro.sample("df", dist.Gamma(2.0, 0.1))
    with pyro.plate("days", len(y)):
        steps = pyro.sample("steps", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.StudentT(df, 0.0, torch.exp(start + drift * steps.cumsum(-1))), obs=y)


def gp(x: Tensor, y: Tensor) -> None:
    amplitude = pyro.sample("amplitude", dist.LogNormal(0.0, 1.0))
    length = pyro.sample("length", dist.LogNormal(0.0, 1.0))
    noise = pyro.sample("noise", dist.LogNormal(-1.0, 1.0))
    covariance = amplitude**2 * torch.exp(-0.5 * ((x[:, None] - x) / length) ** 2) + noise**2 * torch.eye(len(x))
    pyro.sample("y", dist.MultivariateNormal(torch.zeros_like(y), covariance), obs=y)


def dp_mixture(y: Tensor) -> None:
    with pyro.plate("sticks", COMPONENTS - 1):
        breaks = pyro.sample("breaks", dist.Beta(1.0, 1.0))
    with pyro.plate("components", COMPONENTS):
        means = pyro.sample("means", dist.Normal(0.0, 5.0))
    noise = pyro.sample("noise", dist.LogNormal(0.0, 0.5))
    weights = nn.functional.pad(breaks, (0, 1), value=1) * nn.functional.pad((1 - breaks).cumprod(-1), (1, 0), value=1)
    with pyro.plate("rows", len(y)):
        component = pyro.sample("component", dist.Categorical(weights), infer={"enumerate": "parallel"})
        pyro.sample("y", dist.Normal(means[component], noise), obs=y)


def network(x: Tensor, y: Tensor) -> None:
    hidden = torch.tanh(x[:, None] @ _normals("w1", 1, HIDDEN) + _normals("b1", HIDDEN))
    mean = hidden @ _normals("w2", HIDDEN) + _normals("b2")
    noise = pyro.sample("noise", dist.HalfNormal(1.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(mean, noise), obs=y)


class LDA:
    """Latent Dirichlet allocation, with each word's topic summed out, and a mean-field Dirichlet guide."""

    def model(self, counts: Tensor) -> None:
        with pyro.plate("all_topics", TOPICS):
            topics = pyro.sample("topics", dist.Dirichlet(torch.full([counts.shape[1]], 0.5)))
        with pyro.plate("documents", len(counts)):
            shares = pyro.sample("shares", dist.Dirichlet(torch.full([TOPICS], 0.5)))
            pyro.sample("counts", dist.Multinomial(100, shares @ topics), obs=counts)

    def guide(self, counts: Tensor) -> None:
        words = pyro.param("words", lambda: 1 + counts[:TOPICS], constraints.positive)
        mixes = pyro.param("mixes", lambda: torch.ones(len(counts), TOPICS), constraints.positive)
        with pyro.plate("all_topics", TOPICS):
            pyro.sample("topics", dist.Dirichlet(words))
        with pyro.plate("documents", len(counts)):
            pyro.sample("shares", dist.Dirichlet(mixes))


class VAE(nn.Module):
    """A variational autoencoder, trained on mini-batches."""

    def __init__(self, pixels: int = 256, batch: int | None = BATCH) -> None:
        super().__init__()
        self.batch = batch
        self.encoder = nn.Sequential(nn.Linear(pixels, WIDTH), nn.Softplus(), nn.Linear(WIDTH, 2 * CODE))
        self.decoder = nn.Sequential(nn.Linear(CODE, WIDTH), nn.Softplus(), nn.Linear(WIDTH, pixels))

    def model(self, images: Tensor) -> None:
        pyro.module("decoder", self.decoder)
        with pyro.plate("images", len(images), subsample_size=self.batch) as batch:
            code = _normals("code", CODE)
            pyro.sample("pixels", dist.Bernoulli(logits=self.decoder(code)).to_event(1), obs=images[batch])

    def guide(self, images: Tensor) -> None:
        pyro.module("encoder", self.encoder)
        with pyro.plate("images", len(images), subsample_size=self.batch) as batch:
            loc, log_scale = self.encoder(images[batch]).chunk(2, -1)
            pyro.sample("code", dist.Normal(loc, log_scale.exp()).to_event(1))


MODELS = {
    "grouped": grouped,
    "state_space_loop": state_space_loop,
    "state_space": state_space,
    "volatility": volatility,
    "gp_200": gp,
    "gp_1000": gp,
    "dp_mixture": dp_mixture,
    "network": network,
    "long_loop": state_space_loop,
}
GUIDED = {"lda": LDA, "vae": VAE}

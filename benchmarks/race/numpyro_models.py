"""The race's models as NumPyro's users write them, under the names of their Pyro twins."""

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro import deterministic, param, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.distributions import constraints

from benchmarks.race.simulated import BATCH, CODE, COMPONENTS, GROUPS, HIDDEN, TOPICS


def flat(support: constraints.Constraint, *shape: int) -> dist.Distribution:
    return dist.ImproperUniform(support, (), shape)


def _normals(name: str, *shape: int) -> Array:
    return sample(name, dist.Normal(0, 1).expand(shape).to_event(len(shape)))


def eight_schools(y: Array, sigma: Array) -> None:
    mu, tau = sample("mu", dist.Normal(0, 5)), sample("tau", dist.HalfCauchy(5))
    z = sample("theta_trans", dist.Normal(0, 1).expand([len(y)]))
    sample("y", dist.Normal(deterministic("theta", mu + tau * z), sigma), obs=y)


def ark(lags: Array, y: Array) -> None:
    alpha, beta = (sample("alpha", dist.Normal(0, 10)), sample("beta", dist.Normal(0, 10).expand([lags.shape[1]])))
    sample("y", dist.Normal(alpha + lags @ beta, sample("sigma", dist.HalfCauchy(2.5))), obs=y)


def garch(y: Array, sigma1: Array) -> None:
    mu, alpha0 = sample("mu", flat(constraints.real)), sample("alpha0", flat(constraints.positive))
    alpha1 = sample("alpha1", dist.Beta(1, 2))
    beta1 = deterministic("beta1", (1 - alpha1) * sample("beta1_share", dist.Uniform(0, 1)))

    def step(variance: Array, shock: Array) -> tuple[Array, Array]:
        return shock + beta1 * variance, variance

    _, variances = jax.lax.scan(step, sigma1**2, alpha0 + alpha1 * (y - mu) ** 2)
    sample("y", dist.Normal(mu, jnp.sqrt(variances)), obs=y)


def gauss_mix(y: Array) -> None:
    mu = sample("mu", flat(constraints.ordered_vector, 2))
    numpyro.factor("mu_prior", dist.Normal(0, 2).log_prob(mu).sum())
    sigma, theta = sample("sigma", dist.HalfNormal(2).expand([2])), sample("theta", dist.Beta(5, 5))
    sample("y", dist.MixtureSameFamily(dist.Categorical(jnp.stack([theta, 1 - theta])), dist.Normal(mu, sigma)), obs=y)


def german(x: Array, y: Array) -> None:
    sample("y", dist.Bernoulli(logits=x @ sample("w", dist.Normal(0, 1).expand([x.shape[1]]))), obs=y)


def grouped(x: Array, group: Array, y: Array) -> None:
    w, intercept = sample("w", dist.Normal(0, 1).expand([x.shape[1]])), sample("intercept", dist.Normal(0, 2))
    effect = sample("scale", dist.HalfNormal(1)) * sample("z", dist.Normal(0, 1).expand([GROUPS]))
    sample("y", dist.Bernoulli(logits=intercept + x @ w + effect[group]), obs=y)


def state_space_loop(y: Array) -> None:
    drift, noise = sample("drift", dist.HalfNormal(1)), sample("noise", dist.HalfNormal(1))

    def step(level: Array, observed: Array) -> tuple[Array, None]:
        level = sample("level", dist.Normal(level, drift))
        sample("y", dist.Normal(level, noise), obs=observed)
        return level, None

    scan(step, jnp.zeros(()), y)


def state_space(y: Array) -> None:
    drift, noise = sample("drift", dist.HalfNormal(1)), sample("noise", dist.HalfNormal(1))
    sample("y", dist.Normal(drift * _normals("steps", len(y)).cumsum(), noise), obs=y)


def volatility(y: Array) -> None:
    start, drift, df = _normals("start"), sample("drift", dist.Exponential(20)), sample("df", dist.Gamma(2, 0.1))
    sample("y", dist.StudentT(df, 0, jnp.exp(start + drift * _normals("steps", len(y)).cumsum())), obs=y)


def gp(x: Array, y: Array) -> None:
    amplitude, length = sample("amplitude", dist.LogNormal(0, 1)), sample("length", dist.LogNormal(0, 1))
    noise = sample("noise", dist.LogNormal(-1, 1))
    covariance = amplitude**2 * jnp.exp(-0.5 * ((x[:, None] - x) / length) ** 2) + noise**2 * jnp.eye(len(x))
    sample("y", dist.MultivariateNormal(jnp.zeros(len(x)), covariance), obs=y)


gp_200 = gp_1000 = gp


def dp_mixture(y: Array) -> None:
    breaks = sample("breaks", dist.Beta(1, 1).expand([COMPONENTS - 1]))
    means, noise = sample("means", dist.Normal(0, 5).expand([COMPONENTS])), sample("noise", dist.LogNormal(0, 0.5))
    weights = jnp.append(breaks, 1) * jnp.append(1, jnp.cumprod(1 - breaks))
    sample("y", dist.MixtureSameFamily(dist.Categorical(weights), dist.Normal(means, noise)), obs=y)


def network(x: Array, y: Array) -> None:
    hidden = jnp.tanh(x[:, None] @ _normals("w1", 1, HIDDEN) + _normals("b1", HIDDEN))
    mean = hidden @ _normals("w2", HIDDEN) + _normals("b2")
    sample("y", dist.Normal(mean, sample("noise", dist.HalfNormal(1))), obs=y)


def lda(counts: Array) -> None:
    with plate("all_topics", TOPICS):
        topics = sample("topics", dist.Dirichlet(jnp.full(counts.shape[1], 0.5)))
    with plate("documents", len(counts)):
        shares = sample("shares", dist.Dirichlet(jnp.full(TOPICS, 0.5)))
        sample("counts", dist.Multinomial(100, shares @ topics), obs=counts)


def lda_guide(counts: Array) -> None:
    words = param("words", 1 + counts[:TOPICS], constraint=constraints.positive)
    mixes = param("mixes", jnp.ones((len(counts), TOPICS)), constraint=constraints.positive)
    with plate("all_topics", TOPICS):
        sample("topics", dist.Dirichlet(words))
    with plate("documents", len(counts)):
        sample("shares", dist.Dirichlet(mixes))


def _perceptron(name: str, initial: dict[str, Array], x: Array) -> Array:
    keys = (f"{name}.{layer}.{part}" for layer in (0, 2) for part in ("weight", "bias"))
    w1, b1, w2, b2 = (param(key, initial[key]) for key in keys)
    return jax.nn.softplus(x @ w1.T + b1) @ w2.T + b2


def vae(images: Array, initial: dict[str, Array]) -> None:
    with plate("images", len(images), subsample_size=BATCH) as batch:
        logits = _perceptron("decoder", initial, _normals("code", CODE))
        sample("pixels", dist.Bernoulli(logits=logits).to_event(1), obs=images[batch])


def vae_guide(images: Array, initial: dict[str, Array]) -> None:
    with plate("images", len(images), subsample_size=BATCH) as batch:
        loc, log_scale = jnp.split(_perceptron("encoder", initial, images[batch]), 2, -1)
        sample("code", dist.Normal(loc, jnp.exp(log_scale)).to_event(1))

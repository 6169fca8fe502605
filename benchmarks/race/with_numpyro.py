"""The race's models, NUTS and VI in NumPyro, in its default float32."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import deterministic, sample
from numpyro.distributions import constraints
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO, autoguide


def flat(support, *shape):
    return dist.ImproperUniform(support, (), shape)


def eight_schools(y, sigma):
    mu, tau = sample("mu", dist.Normal(0, 5)), sample("tau", dist.HalfCauchy(5))
    z = sample("z", dist.Normal(0, 1).expand([len(y)]))
    sample("y", dist.Normal(deterministic("theta", mu + tau * z), sigma), obs=y)


def ark(lags, y):
    alpha, beta = (sample("alpha", dist.Normal(0, 10)), sample("beta", dist.Normal(0, 10).expand([lags.shape[1]])))
    sample("y", dist.Normal(alpha + lags @ beta, sample("sigma", dist.HalfCauchy(2.5))), obs=y)


def diamonds(x, y):
    b, intercept = (sample("b", dist.Normal(0, 1).expand([x.shape[1]])), sample("Intercept", dist.StudentT(3, 8, 10)))
    sigma = sample("sigma", dist.FoldedDistribution(dist.StudentT(3, 0, 10)))
    sample("y", dist.Normal(intercept + x @ b, sigma), obs=y)


def earnings(x, y):
    beta = sample("beta", flat(constraints.real, 4))
    sample("y", dist.Normal(x @ beta, sample("sigma", flat(constraints.positive))), obs=y)


def kidiq(x, y):
    beta = sample("beta", flat(constraints.real, 4))
    sample("y", dist.Normal(x @ beta, sample("sigma", dist.HalfCauchy(2.5))), obs=y)


def sblrc(x, y):
    beta = sample("beta", dist.Normal(0, 10).expand([x.shape[1]]))
    sample("y", dist.Normal(x @ beta, sample("sigma", dist.HalfNormal(10))), obs=y)


def garch(y, sigma1):
    mu, alpha0 = sample("mu", flat(constraints.real)), sample("alpha0", flat(constraints.positive))
    alpha1 = sample("alpha1", dist.Beta(1, 2))
    beta1 = deterministic("beta1", (1 - alpha1) * sample("beta1_share", dist.Uniform(0, 1)))

    def step(variance, shock):
        return shock + beta1 * variance, variance

    _, variances = jax.lax.scan(step, sigma1**2, alpha0 + alpha1 * (y - mu) ** 2)
    sample("y", dist.Normal(mu, jnp.sqrt(variances)), obs=y)


def gp_regr(x, y):
    rho, alpha = sample("rho", dist.Gamma(25, 4)), sample("alpha", dist.HalfNormal(2))
    noise = sample("sigma", dist.HalfNormal(1)) * jnp.eye(len(x))
    covariance = alpha**2 * jnp.exp(-((x[:, None] - x) ** 2) / (2 * rho**2)) + noise
    sample("y", dist.MultivariateNormal(jnp.zeros(len(x)), covariance), obs=y)


def gauss_mix(y):
    mu = sample("mu", flat(constraints.ordered_vector, 2))
    numpyro.factor("mu_prior", dist.Normal(0, 2).log_prob(mu).sum())
    sigma, theta = sample("sigma", dist.HalfNormal(2).expand([2])), sample("theta", dist.Beta(5, 5))
    sample("y", dist.MixtureSameFamily(dist.Categorical(jnp.stack([theta, 1 - theta])), dist.Normal(mu, sigma)), obs=y)


def german(x, y):
    sample("y", dist.Bernoulli(logits=x @ sample("w", dist.Normal(0, 1).expand([x.shape[1]]))), obs=y)


def grouped(x, group, y):
    w, intercept = sample("w", dist.Normal(0, 1).expand([x.shape[1]])), sample("intercept", dist.Normal(0, 2))
    effect = sample("scale", dist.HalfNormal(1)) * sample("z", dist.Normal(0, 1).expand([300]))
    sample("y", dist.Bernoulli(logits=intercept + x @ w + effect[group]), obs=y)


def additive(centre, unit, features, shapes, roughness, levels):
    total = sample("intercept", dist.Normal(centre, 2.5 * unit))
    total += features @ sample("beta", dist.Normal(0, unit).expand([features.shape[1]]))
    total += shapes @ sample("curves", dist.Normal(0, roughness))
    for name, (size, level, scale, centring) in levels.items():
        if scale is None:
            scale = sample(f"{name}.scale", dist.LogNormal(np.log(0.3 * unit), 1))
            raw = sample(f"{name}.raw", dist.Normal(0, scale**centring))
            total += deterministic(f"{name}.effect", scale ** (1 - centring) * raw)[level]
        else:
            total += sample(f"{name}.effect", dist.Normal(0, scale).expand([size]))[level]
    return total


def house_prices(*args):
    sample("y", dist.Normal(additive(*args[:-1]), sample("sigma", dist.HalfNormal(args[1]))), obs=args[-1])


def ctr(*args):
    sample("y", dist.Bernoulli(logits=additive(*args[:-1])), obs=args[-1])


def prepare(cache):
    numpyro.set_host_device_count(os.cpu_count())
    jax.config.update("jax_compilation_cache_dir", str(cache / "jax"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_persistent_cache_min_entry_size_bytes", -1)


def _on_device(arrays):
    return [jnp.asarray(each) if isinstance(each, np.ndarray) else each for each in arrays]


def nuts(name, arrays, variant, draws, seed):
    chains = os.cpu_count()
    kernel = NUTS(globals()[name], dense_mass=variant == "dense")
    sampler = MCMC(kernel, num_warmup=1000, num_samples=draws // chains, num_chains=chains, progress_bar=False)
    sampler.run(jax.random.key(seed), *_on_device(arrays))
    return {site: np.asarray(values) for site, values in sampler.get_samples(group_by_chain=True).items()}


def vi(name, arrays, family, rate, seed, report):
    model, arrays = globals()[name], _on_device(arrays)
    guide = (autoguide.AutoDiagonalNormal if family == "normal" else autoguide.AutoMultivariateNormal)(model)
    svi = SVI(model, guide, numpyro.optim.Adam(rate), Trace_ELBO())
    state = svi.init(jax.random.key(seed), *arrays)
    advance = jax.jit(lambda state, n: jax.lax.fori_loop(0, n, lambda _, s: svi.stable_update(s, *arrays)[0], state))

    def gaussian():
        params = {key: np.asarray(value) for key, value in svi.get_params(state).items()}
        places = guide._unpack_latent(jnp.arange(float(len(params["auto_loc"]))))
        places = {site.removesuffix("_share"): np.asarray(each).astype(int).ravel() for site, each in places.items()}
        return places, params["auto_loc"], params.get("auto_scale_tril", params.get("auto_scale"))

    steps = 0
    while True:
        more = max(50, steps // 4)
        state, steps = jax.block_until_ready(advance(state, more)), steps + more
        report(gaussian)

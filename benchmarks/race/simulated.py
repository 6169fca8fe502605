"""Seeded data for the models that have no published data, as each model's arguments."""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.random import Generator
from scipy.special import expit

Arrays = tuple[np.ndarray, ...]
GROUPS, COMPONENTS, HIDDEN = 300, 10, 8
TOPICS, CODE, WIDTH, BATCH = 8, 8, 128, 128


def grouped(rng: Generator) -> Arrays:
    x, group = rng.normal(size=(10_000, 20)) + rng.normal(size=(10_000, 1)), rng.integers(GROUPS, size=10_000)
    logits = x @ rng.normal(0, 0.3, 20) + rng.normal(0, 0.7, GROUPS)[group] - 0.5
    return x, group, (rng.random(10_000) < expit(logits)).astype(float)


def noisy_walk(rng: Generator, steps: int = 500) -> Arrays:
    return (rng.normal(rng.normal(0, 0.3, steps).cumsum(), 0.5),)


def returns(rng: Generator) -> Arrays:
    return (np.exp(rng.normal(0, 0.05, 1000).cumsum()) * rng.standard_t(8, 1000),)


def curve(rng: Generator, points: int) -> Arrays:
    x = np.sort(rng.uniform(-3, 3, points))
    return x, rng.normal(np.sin(2 * x) + 0.3 * x, 0.3)


def clusters(rng: Generator) -> Arrays:
    cluster = rng.choice(3, 300, p=[0.5, 0.3, 0.2])
    return (rng.normal(np.array([-4.0, 0.0, 5.0])[cluster], 1.0),)


def documents(rng: Generator) -> Arrays:
    """Counts of 200 words in 1,000 documents."""
    topics, shares = rng.dirichlet(np.full(200, 0.1), TOPICS), rng.dirichlet(np.full(TOPICS, 0.5), 1000)
    return (rng.multinomial(100, shares @ topics).astype(float),)


def images(rng: Generator) -> Arrays:
    """4,096 blobs, of 16 × 16 black or white pixels."""
    centre, radius = rng.uniform(4, 12, (4096, 1, 2)), rng.uniform(2, 4, (4096, 1, 2))
    pixels = np.indices((16, 16)).reshape(2, -1).T
    return ((rng.random((4096, 256)) < expit(4 - 4 * (((pixels - centre) / radius) ** 2).sum(-1))).astype(float),)


SIMULATORS: dict[str, Callable[[Generator], Arrays]] = {
    "grouped": grouped,
    "state_space_loop": noisy_walk,
    "state_space": noisy_walk,
    "volatility": returns,
    "gp_200": partial(curve, points=200),
    "gp_1000": partial(curve, points=1000),
    "dp_mixture": clusters,
    "network": partial(curve, points=100),
    "lda": documents,
    "vae": images,
    "long_loop": partial(noisy_walk, steps=5000),
}


def simulate(name: str) -> Arrays:
    return SIMULATORS[name](np.random.default_rng(0))

"""Loops of many kinds. Each takes twelve numbers and a series, and gives tensors that depend on every step."""

import random
from collections.abc import Callable

import torch
from torch import Tensor


def arma(x: Tensor, y: Tensor) -> Tensor:
    means = [x[0]]
    for t in range(1, len(y)):
        means.append(x[0] + x[1] * y[t - 1] + x[2].tanh() * (y[t - 1] - means[-1]))
    return torch.stack(means)


def garch(x: Tensor, y: Tensor) -> Tensor:
    shocks, variances = x[0].exp() * (y - x[1]) ** 2, [torch.ones((), dtype=x.dtype)]
    for t in range(1, len(y)):
        variances.append(shocks[t - 1] + x[2].sigmoid() * variances[-1])
    return torch.stack(variances).log()


def lags(x: Tensor, y: Tensor) -> Tensor:
    path = list(x[:5])
    for each in y:
        path.append((0.3 * path[-1] - x[5] * path[-2] + x[6] * path[-5]).tanh() + each)
    return torch.stack(path)


def windows(x: Tensor, y: Tensor) -> Tensor:
    scaled = y * x[3]
    return torch.cat([(scaled[t - 3 : t] * x[:3]).sum(0, keepdim=True).sin() for t in range(3, len(y))])


def rnn(x: Tensor, y: Tensor) -> Tensor:
    hidden, states = x.new_zeros(3), []
    for each in y:
        hidden = torch.tanh(x[:9].reshape(3, 3) @ hidden + x[9:] * each)
        states.append(hidden)
    return torch.stack(states, 1)


def wide_rnn(x: Tensor, y: Tensor) -> Tensor:
    weights, hidden = torch.outer(*[torch.cat([x, -x])] * 2).sin() / 5, x.new_zeros(2, 24)
    for each in y:
        hidden = torch.tanh(hidden @ weights + each)
    return hidden


def missing(x: Tensor, y: Tensor) -> Tensor:
    """A Kalman filter that skips some observations, and takes others otherwise."""
    mean, variance, total = x[0], x[1].exp(), x.new_zeros(())
    for each in y:
        variance = variance + x[2].exp()
        if each > -0.5:
            spread = variance + (x[3].exp() if each < 1 else 2)
            total = total - (each - mean) ** 2 / spread - spread.log()
            mean, variance = mean + variance / spread * (each - mean), variance * (1 - variance / spread)
    return total


def nested(x: Tensor, y: Tensor) -> Tensor:
    state, path = x[:2], []
    for each in y:
        for _ in range(2 + int(each > 0)):
            first, second = state
            state = state + 0.05 * torch.stack([second * x[2], -first.sin() - second * x[3] ** 2])
        path.append(state * each)
    return torch.stack(path)


def preallocated(x: Tensor, y: Tensor) -> Tensor:
    path = x.new_zeros(len(y))
    path[0] = x[0]
    for t in range(1, len(y)):
        path[t] = x[1].tanh() * path[t - 1].clone() + x[2] * y[t]
    return path


def preallocated_rows(x: Tensor, y: Tensor) -> Tensor:
    path = x.new_ones(len(y), 2)
    for t in range(2, len(y)):
        path[t, 0] = (x[0] * path[t - 1, 1].clone()).sin() + y[t]
        path[t, 1] = path[t - 2, 0]
        path[t] += x[1:3]
    return path


def swaps(x: Tensor, y: Tensor) -> Tensor:
    ring = x * 1
    for t, each in enumerate(y):
        first, second = ring[t % 12].clone(), ring[(5 * t + 1) % 12].clone()
        ring[t % 12], ring[(5 * t + 1) % 12] = second, first.sin() + each
    return ring


def plain_numbers(x: Tensor, y: Tensor) -> Tensor:
    level = x[0]
    for t, each in enumerate(y.tolist()):
        level = (level * x[1]).cos() * each + (t - x[2]) / (t + 1)
    return level


def indexed(x: Tensor, y: Tensor) -> Tensor:
    level, groups = x[:2], (y.abs() * 7).long() % 12
    for t in range(1, len(y)):
        level = (level * x[groups[t - 1 : t + 1]]).sin() + x[int(groups[t])]
    return level


def switching(x: Tensor, y: Tensor) -> Tensor:
    level, path = x[:3], []
    for each in y:
        level = torch.where(level > each, level * 0.5, level + x[3:6]) + 0.1 * x[level.argmax()]
        path.append(level)
    return torch.stack(path)


def forward_algorithm(x: Tensor, y: Tensor) -> Tensor:
    moves, alpha = x[:9].reshape(3, 3).log_softmax(1), x.new_zeros(3)
    for emission in -((y[:, None] - x[9:]) ** 2):
        alpha = (alpha[:, None] + moves).logsumexp(0) + emission
    return alpha


def factorised(x: Tensor, y: Tensor) -> Tensor:
    covariance, total = torch.eye(2, dtype=x.dtype), 0
    for each in y:
        move = x[:4].reshape(2, 2).tanh() / 2
        covariance = move @ covariance @ move.T + torch.eye(2) * (1 + each**2)
        total = total + torch.linalg.cholesky(covariance).diagonal().log()
    return total


def one_after_another(x: Tensor, y: Tensor) -> Tensor:
    return preallocated(x, garch(x, arma(x, y)).tanh()) + lags(x, y)[5:]


def generated(seed: int) -> Callable[[Tensor, Tensor], Tensor]:
    """A random step, on a history of vectors and a table that is written in place. Some lines depend on the data."""
    choices = random.Random(seed)
    lines = [[choices.randrange(n) for n in (12, 5, 5, 3, 5)] for _ in range(choices.randint(3, 9))]

    def loop(x: Tensor, y: Tensor) -> Tensor:
        past, table, sums = list((x[:, None] * x[:3]).unbind()), x.new_ones(len(y), 3), x * y[:, None]
        for t, each in enumerate(y):
            for kind, first, second, column, when in lines:
                a, b, row = past[-1 - first], past[-1 - second], (t - first) % len(y)
                if when == 0 and each > 0.3:
                    continue
                if kind == 0:
                    table[row] = a
                elif kind == 1:
                    table[t, column] += b[column]
                elif kind == 2:
                    table[row, :2] = table[t, 1:].clone()
                else:
                    past.append(_LINES[kind - 3](a, b, table[row], sums[row, column : column + 3], x, t).tanh())
        return torch.cat([torch.stack(past[:: 1 + seed % 3], seed % 2).flatten(), table.flatten(), sums[0]])

    return loop


_LINES = [
    lambda a, b, row, data, x, t: a * b + data,
    lambda a, b, row, data, x, t: row.clone() - a,
    lambda a, b, row, data, x, t: x[3:].reshape(3, 3) @ a + t % 4,
    lambda a, b, row, data, x, t: torch.stack([a[1], b.sum(), data[0]]),
    lambda a, b, row, data, x, t: torch.where(a > data, b, x[t % 12]),
    lambda a, b, row, data, x, t: torch.cat([a[:2], x[:1].exp()]) / (2 + b),
    lambda a, b, row, data, x, t: a.cumsum(0) + row * 0.5,
    lambda a, b, row, data, x, t: (a[:, None] + b).logsumexp(1) - 1,
    lambda a, b, row, data, x, t: a.flip(0) * data.detach() + b[[2, 2, 0]],
]
LOOPS = [arma, garch, lags, windows, rnn, wide_rnn, missing, nested, preallocated, preallocated_rows, swaps]
LOOPS += [plain_numbers, indexed, switching, forward_algorithm, factorised, one_after_another]

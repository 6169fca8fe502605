"""Data-parallel SVI over the processes that `torchrun` starts."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import torch
import torch.distributed as distributed
from pyro import poutine
from torch import Tensor

from pyrometer.errors import InputError
from pyrometer.inference.method import Context, Method
from pyrometer.inference.problem import Problem
from pyrometer.inference.state.snapshot import Snapshot
from pyrometer.inference.state.turns import aside
from pyrometer.inference.svi.adam import Gradient


class Ranks:
    """This process's place among the ranks; alone, unless `together`.

    Each rank estimates the whole ELBO from a batch of its own, scaled up to all the rows. Their mean is one
    estimate from a larger batch, in which the prior counts once.
    """

    def __init__(self, together: bool) -> None:
        self.together = together
        if together and not distributed.is_initialized():
            if "RANK" not in os.environ:
                raise InputError("distributed=True needs the script to be started by torchrun.")
            distributed.init_process_group("gloo")  # beside a GPU torch would choose NCCL, which refuses CPU tensors
        self.rank = distributed.get_rank() if together else 0

    def first(self, value: Tensor) -> Tensor:
        """Rank 0's `value`."""
        if not self.together:
            return value
        total = value.detach().to(torch.float64 if value.is_floating_point() else torch.int64, copy=True).contiguous()
        _add_up(total.zero_() if self.rank else total)
        return total.to(value.dtype)

    def averaged(self, gradient: Gradient) -> Gradient:
        def over_ranks(position: Tensor, age: int) -> tuple[float, Tensor]:
            elbo, grad = gradient(position, age)
            total = torch.cat([grad, grad.new_tensor([elbo])]) / distributed.get_world_size()
            _add_up(total)
            return total[-1].item(), total[:-1]

        return over_ranks if self.together else gradient


def _add_up(tensor: Tensor) -> None:
    with aside(for_fits=True):  # another rank may be a thread of this process
        distributed.all_reduce(tensor)


@contextmanager
def as_first_rank(problem: Problem, method: Method, context: Context) -> Iterator[Context]:
    """Inside, a distributed method's modules hold rank 0's weights, and the context has its seed.

    Every rank then searches for the same start. Frozen weights and buffers count, as each rank made its own.
    """
    if not getattr(method, "distributed", False) or context.engine == "pyro":
        yield context
        return
    ranks, weights = Ranks(together=True), _weights(problem, method, context)
    before = [each.data for each in weights]
    try:
        for each in weights:
            each.data = ranks.first(each.data)
        yield replace(context, seed=int(ranks.first(torch.tensor([context.seed]))))
    finally:
        for each, data in zip(weights, before, strict=True):
            each.data = data


def _weights(problem: Problem, method: Method, context: Context) -> list[Tensor]:
    """The modules' tensors and the `pyro.param`s' starting values, in an order that all ranks share."""
    if problem.scenario:  # which makes its own, from the seed
        return []
    walk = Snapshot()
    walk((problem.model, problem.args, problem.kwargs, getattr(method, "guide", None)))
    weights = [each for module in walk.modules() for each in (*module.parameters(), *module.buffers())]
    with context.isolated(), torch.no_grad(), suppress(Exception):  # the fit is about to say why it does not run
        sites = poutine.trace(problem, param_only=True).get_trace().nodes.values()
        weights += [each for site in sites if site["type"] == "param" for each in site["args"][1:2]]
    return list(dict.fromkeys(each for each in weights if isinstance(each, Tensor) and not each.is_sparse))

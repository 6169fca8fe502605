"""Data-parallel SVI over the processes that `torchrun` starts."""

import os

import torch
import torch.distributed as distributed
from torch import Tensor

from pyrometer.errors import InputError
from pyrometer.inference.ascent import Gradient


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

    def averaged(self, gradient: Gradient) -> Gradient:
        def over_ranks(position: Tensor, age: int) -> tuple[float, Tensor]:
            elbo, slope = gradient(position, age)
            total = torch.cat([slope, slope.new_tensor([elbo])]) / distributed.get_world_size()
            distributed.all_reduce(total)
            return total[-1].item(), total[:-1]

        return over_ranks if self.together else gradient

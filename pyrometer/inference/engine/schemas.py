"""What a tracer needs to know of each ATen operation."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pyrometer.inference.engine.guards import GUARDED

_SHAPE_ONLY = {"empty_like", "full_like", "ones_like", "zeros_like", "is_same_size"}
_SHAPE_ONLY |= {"new_empty", "new_empty_strided", "new_full", "new_ones", "new_zeros"}
_SHAPE_ONLY |= {"rand_like", "randn_like", "randint_like"}
_FUSED = ("convolution", "rnn", "lstm", "grid_sampler", "attention")
_NEVER_RAISE = {"sum", "cat", "stack", "mv", "mm", "dot", "_to_copy", "select_backward", "slice_backward", "logsumexp"}


class Schema:
    """Torch is slow to answer these, so it is asked once for each operation."""

    def __init__(self, op: Any) -> None:
        keys, tags = torch._C.DispatchKey, op.tags
        self.op, self.name = op, op.overloadpacket.__name__
        self.names = [each.name for each in op._schema.arguments]
        self.defaults = [each.default_value for each in op._schema.arguments]
        self.is_random = torch.Tag.nondeterministic_seeded in tags
        self.is_composite = op.has_kernel_for_dispatch_key(keys.CompositeImplicitAutograd)
        self.is_composite &= not op.has_kernel_for_dispatch_key(keys.CPU)
        self.is_view = op.is_view or torch.Tag.inplace_view in tags
        self.is_mutable, self.reads_shapes_only = op._schema.is_mutable, self.name in _SHAPE_ONLY
        self.is_fused = any(kind in self.name for kind in _FUSED)
        self.is_dynamic = torch.Tag.dynamic_output_shape in tags
        self.is_guarded = self.name in GUARDED
        self.may_raise = self.name not in _NEVER_RAISE and torch.Tag.pointwise not in tags

    def ordered(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        """Every argument, in the schema's order."""
        rest = self.defaults[len(args) :]
        return [*args, *(map(kwargs.get, self.names[len(args) :], rest) if kwargs else rest)]


_schemas: dict[int, Schema] = {}  # by id, as an operation's hash is computed in Python


def schema_of(op: Any) -> Schema:
    return _schemas.get(id(op)) or _schemas.setdefault(id(op), Schema(op))


def by_schema(op: Any, ordered: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
    """The inverse of `Schema.ordered`."""
    named = list(zip(op._schema.arguments, ordered, strict=True))
    return [arg for each, arg in named if not each.kwarg_only], {e.name: arg for e, arg in named if e.kwarg_only}


def materialised(op: Any, args: Sequence[Any]) -> Sequence[Any]:
    """Autograd's symbolic zeros have no memory. Below a dispatch mode, arithmetic with a number would read it."""
    if op._overloadname == "Scalar" and isinstance(args[0], Tensor) and args[0]._is_zerotensor():
        return torch.zeros(args[0].shape, dtype=args[0].dtype, device=args[0].device), *args[1:]
    return args

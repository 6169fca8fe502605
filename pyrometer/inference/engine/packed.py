"""Named tensors packed into one, so that a call to compiled code passes one pointer for them all."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Layout:
    """Where each field of a tensor, a dict of tensors or a NamedTuple of tensors lies in a flat vector."""

    kind: Any
    fields: Mapping[str, tuple[slice, torch.Size, torch.dtype]]
    size: int

    @classmethod
    def of(cls, value: Any, leading: int = 0) -> "Layout":
        fields, size = {}, 0
        for name, tensor in _named(value).items():
            shape = tensor.shape[leading:]
            dtype = torch.float64 if tensor.is_floating_point() else tensor.dtype
            fields[name] = (slice(size, size + prod(shape)), shape, dtype)
            size += prod(shape)
        return cls(Tensor if isinstance(value, Tensor) else type(value), fields, size)

    def pack(self, value: Any, leading: int = 0) -> Tensor:
        """`value` as float64, shaped (*leading dimensions, size)."""
        named = _named(value)
        parts = [
            named[name].reshape(*named[name].shape[:leading], prod(shape)).double()
            for name, (_, shape, _) in self.fields.items()
        ]
        return (
            (parts[0].contiguous() if len(parts) == 1 else torch.cat(parts, -1))
            if parts
            else torch.empty(0, dtype=torch.float64)
        )

    def field(self, flat: Tensor, name: str) -> Tensor:
        span, shape, dtype = self.fields[name]
        return flat[..., span].reshape((*flat.shape[:-1], *shape)).to(dtype)

    def unpack(self, flat: Tensor) -> Any:
        named = {name: self.field(flat, name) for name in self.fields}
        return named["value"] if self.kind is Tensor else self.kind(**named)


def _named(value: Any) -> Mapping[str, Tensor]:
    if isinstance(value, Tensor):
        return {"value": value}
    return value if isinstance(value, Mapping) else value._asdict()


class Packed:
    """Fields for many chains, stored as (size, chains); or for all chains alike, stored as (size,).

    A field read as an attribute is shaped (chains, ...). A pack of one bare tensor calls it `value`.
    """

    __slots__ = ("flat", "layout")

    def __init__(self, layout: Layout, flat: Tensor) -> None:
        self.layout, self.flat = layout, flat

    @classmethod
    def of(cls, value: Any) -> "Packed":
        """From tensors that each have a leading dimension for chains."""
        layout = Layout.of(value, leading=1)
        return cls(layout, layout.pack(value, leading=1).detach().t().contiguous())

    @classmethod
    def shared(cls, value: Any) -> "Packed":
        """From tensors that are the same for every chain."""
        layout = Layout.of(value)
        return cls(layout, layout.pack(value).detach())

    def unpack(self) -> Any:
        return self.layout.unpack(self.flat.t())

    def head(self, layout: Layout) -> "Packed":
        """Its first fields, which must be those of `layout`. Nothing is copied."""
        return Packed(layout, self.flat if layout.size == self.layout.size else self.flat[: layout.size])

    def copy(self, first: str, last: str | None = None) -> Tensor:
        """A run of fields as (chains, size), apart from its storage, so that it may be freed."""
        fields = self.layout.fields
        return self.flat[fields[first][0].start : fields[last or first][0].stop].t().clone()

    def listed(self, name: str) -> list[float]:
        """A scalar field's value for each chain."""
        return self.flat.select(0, self.layout.fields[name][0].start).tolist()

    def __getattr__(self, name: str) -> Tensor:
        if name in Packed.__slots__ or name not in self.layout.fields:
            raise AttributeError(name)
        return self.layout.field(self.flat.t(), name)


class Staged(Packed):
    """A `Packed` that has no values yet: a place in the memory of the `Script` that is being written."""

    __slots__ = ("pointer", "script", "varying")

    def __init__(self, layout: Layout, script: Any, pointer: str, varying: bool) -> None:
        self.layout, self.script, self.pointer, self.varying = layout, script, pointer, varying

    def head(self, layout: Layout) -> "Staged":
        return Staged(layout, self.script, self.pointer, self.varying)

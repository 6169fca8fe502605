"""Trees of plain values, arrays and registered dataclasses, as JSON plus arrays. No pickle, no code.

A dataclass joins with `@stored("tag")`. Files carry the tag and the field names, so a class may move or be
renamed freely, while a change to its fields is a change of file format.
"""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence, Set
from pathlib import PurePath
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import pyro.distributions as dist
import torch

from pyrometer.errors import InputError

C = TypeVar("C", bound=type)
_CLASSES: dict[str, type] = {}
_TAGS: dict[type, str] = {}


def stored(tag: str) -> Callable[[C], C]:
    """Let a dataclass be saved. Its `init` fields are written, and passed back to it on loading."""

    def register(cls: C) -> C:
        _CLASSES[tag], _TAGS[cls] = cls, tag
        return cls

    return register


def is_stored(value: Any) -> bool:
    return type(value) in _TAGS


def fields_of(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record) if field.init}


def pack(value: Any, arrays: list[np.ndarray]) -> Any:
    """`value` as JSON, with its numeric arrays appended to `arrays`. Functions and modules become None."""
    match value:
        case _ if is_stored(value):
            return {"record": _TAGS[type(value)], "fields": pack(fields_of(value), arrays)}
        case np.generic() if value.dtype.kind in "biuf":
            return value.item()
        case None | bool() | int() | float() | str():
            return value
        case PurePath():
            return str(value)
        case torch.Tensor():
            return {"tensor": pack(value.numpy(force=True), arrays)}
        case np.ndarray() if value.dtype.kind == "O":
            return {"objects": pack(value.tolist(), arrays)}
        case np.ndarray():
            arrays.append(value)
            return {"array": len(arrays) - 1}
        case list() | range() | Set() | pd.Index() | pd.Series():
            return [pack(item, arrays) for item in value]
        case tuple():
            return {"tuple": [pack(item, arrays) for item in value]}
        case Mapping():
            return {"dict": [[pack(key, arrays), pack(item, arrays)] for key, item in value.items()]}
        case torch.distributions.Distribution():
            return {"distribution": type(value).__name__, "fields": pack(_arguments(value), arrays)}
        case _ if callable(value):
            return None
    raise InputError(f"A {type(value).__name__} cannot be saved without pickle.")


def unpack(tree: Any, arrays: Sequence[np.ndarray]) -> Any:
    """The inverse of `pack`."""
    match tree:
        case list():
            return [unpack(item, arrays) for item in tree]
        case {"tensor": array}:
            return torch.from_numpy(unpack(array, arrays))
        case {"objects": items}:
            return np.array(unpack(items, arrays), dtype=object)
        case {"array": index}:
            return arrays[index]
        case {"tuple": items}:
            return tuple(unpack(items, arrays))
        case {"dict": pairs}:
            return {unpack(key, arrays): unpack(item, arrays) for key, item in pairs}
        case {"record": tag, "fields": fields}:
            if tag not in _CLASSES:
                raise InputError(
                    f"The file holds a {tag!r}, which is not known here. Import the code that defines it "
                    "before loading, or upgrade pyrometer."
                )
            return _CLASSES[tag](**unpack(fields, arrays))
        case {"distribution": name, "fields": fields}:
            return _family(name)(**unpack(fields, arrays))
    return tree


def _family(name: str) -> Any:
    family = getattr(dist, name, None)
    if not (isinstance(family, type) and issubclass(family, torch.distributions.Distribution)):
        raise InputError(f"A {name} prior cannot be saved or loaded: use one from pyro.distributions.")
    return family


def _arguments(prior: torch.distributions.Distribution) -> dict[str, Any]:
    """The constructor arguments that rebuild `prior`, read back from its attributes."""
    if isinstance(prior, torch.distributions.Independent):
        return {"base_distribution": prior.base_dist, "reinterpreted_batch_ndims": prior.reinterpreted_batch_ndims}
    parameters = inspect.signature(_family(type(prior).__name__).__init__).parameters
    given = {name: p for name, p in parameters.items() if name not in ("self", "validate_args")}
    required = [name for name, p in given.items() if p.default is p.empty]
    # Arguments that default to None are alternatives (probs or logits), and any one of them will do.
    alternative = [name for name, p in given.items() if p.default is None][:1]
    defaulted = [name for name, p in given.items() if p.default not in (p.empty, None)]
    names = required + alternative + defaulted
    if not all(hasattr(prior, name) for name in names) or "transforms" in names:
        raise InputError(f"A {type(prior).__name__} prior cannot be saved without pickle.")
    return {name: getattr(prior, name) for name in names}

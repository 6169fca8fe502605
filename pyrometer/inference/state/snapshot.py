"""A copy of a model and its arguments that later changes to the user's own do not reach."""

import math
import sys
from array import array
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Iterator
from contextlib import suppress
from copy import copy
from enum import Enum
from functools import partial
from inspect import ismethod
from types import CellType, CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor, nn
from torch.distributions import Distribution

from pyrometer.inference.problem import Problem
from pyrometer.inference.state.devices import Mover

_LARGEST_COPY = 4_000_000  # elements of one array or table
_HOLDERS = (nn.Module, Distribution, Messenger, SimpleNamespace, ChainMap, UserDict, UserList)


class Snapshot(Mover):
    """Copies arrays, containers, modules and the user's objects, and functions with their closures and globals.

    Huge arrays are shared, and so is what is reached only through a class or an imported module.
    """

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"))
        self.is_whole = True  # until it meets an array that it does not copy

    def modules(self) -> list[nn.Module]:
        """The originals that it has met."""
        return [original for original, _ in self.done.values() if isinstance(original, nn.Module)]

    def _moved(self, value: Any) -> Any:
        if isinstance(value, Tensor | np.ndarray | pd.DataFrame | pd.Series):
            return self._array(value)
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, list | dict | set | array | bytearray):
            return copy(super()._moved(value))
        if isinstance(value, deque):
            return deque(map(self, value), value.maxlen)
        if isinstance(value, tuple | partial) or ismethod(value):
            return super()._moved(value)
        return self._object(value)

    def _array(self, value: Any) -> Any:
        is_small = math.prod(value.shape) <= _LARGEST_COPY
        if is_small and isinstance(value, nn.Parameter):
            return nn.Parameter(value.detach().clone(), value.requires_grad)
        if is_small and isinstance(value, Tensor):
            return value.detach().clone().requires_grad_(value.requires_grad)
        if is_small:
            return value.copy()
        self.is_whole = False
        return value

    def _object(self, value: Any) -> Any:
        if is_users_object(value) or (isinstance(value, _HOLDERS) and not hasattr(type(value), "__del__")):
            with suppress(TypeError):  # it has slots, or extends a type written in C
                twin = SimpleNamespace() if type(value) is SimpleNamespace else object.__new__(type(value))
                attributes = vars(value)
                self.done[id(value)] = value, twin  # a module's bound methods and hooks lead back to it
                vars(twin).update(self(attributes))
                return value if getattr(type(value), "__slots__", ()) else twin
        return value

    def _function(self, function: FunctionType) -> FunctionType:
        known, is_users = function.__globals__, _is_users(function.__module__)
        if not (is_users or function.__closure__):
            return function
        if is_users:
            used = {*_names(function.__code__), "__builtins__", "__name__", "__package__", "__spec__"}
            known = {name: self(known[name]) for name in sorted(used & known.keys())}
        cells = tuple(self._cell(cell) for cell in function.__closure__ or ())
        twin = FunctionType(function.__code__, known, function.__name__, self(function.__defaults__), cells)
        twin.__kwdefaults__ = self(function.__kwdefaults__)
        vars(twin).update(vars(function))
        return twin

    def _cell(self, cell: CellType) -> CellType:
        if id(cell) not in self.done:
            self.done[id(cell)] = cell, CellType()
            with suppress(ValueError):  # it is empty
                self.done[id(cell)][1].cell_contents = self(cell.cell_contents)
        return self.done[id(cell)][1]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)


def is_users_object(value: Any) -> bool:
    """Whether it is of a class that the user wrote, and can have a twin."""
    is_plain = not isinstance(value, type | ModuleType | Enum) and not hasattr(type(value), "__del__")
    return is_plain and _is_users(type(value).__module__)


def _is_users(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    path = getattr(sys.modules.get(module or ""), "__file__", None) or ""
    is_library = package in ("pyrometer", "pyro", "torch") or package in sys.stdlib_module_names
    return not is_library and "-packages" not in path


def snapshot(problem: Problem) -> tuple[Problem, bool]:
    """`problem` as it is now, and whether all the arrays that were found in it have been copied."""
    copier = Snapshot()
    try:
        model, args, kwargs = copier((problem.model, problem.args, problem.kwargs))
    except Exception:  # the user's objects can refuse in any way, and the fit is worth more than its copy
        return problem, False
    twin = Problem(model, *args, **kwargs)
    twin.origin = problem.origin or problem
    return twin, copier.is_whole

"""Threads take turns with the state that Pyro and torch keep for the whole process."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pyro
import torch
from pyro.poutine import runtime
from pyro.poutine.subsample_messenger import SubsampleMessenger
from torch import Tensor

_VALIDATORS = (pyro.distributions, pyro.infer, pyro.poutine)


@dataclass(frozen=True)
class GlobalState:
    """Pyro's handlers, plates, parameter store and validation, and the CPU's generator."""

    handlers: list[Any]
    dims: list[Any]
    plate_lookup: Any
    store: Any
    validation: list[bool]
    generator: Tensor

    @classmethod
    def now(cls) -> "GlobalState":
        return cls(
            list(runtime._PYRO_STACK),
            list(runtime._DIM_ALLOCATOR._stack),
            vars(SubsampleMessenger)["_subsample"],
            pyro.get_param_store().get_state(),
            [each.is_validation_enabled() for each in _VALIDATORS],
            torch.get_rng_state(),
        )

    def restore(self) -> None:
        runtime._PYRO_STACK[:], runtime._DIM_ALLOCATOR._stack[:] = self.handlers, self.dims
        SubsampleMessenger._subsample = self.plate_lookup
        pyro.get_param_store().clear()
        pyro.get_param_store().set_state(self.store)
        for each, enabled in zip(_VALIDATORS, self.validation, strict=True):
            each.enable_validation(enabled)
        torch.set_rng_state(self.generator)


class _Held(threading.local):
    """What this thread holds. `outside` is the state that it found on taking its turn."""

    outside: GlobalState | None = None
    is_fitting = False


_held, _state, _fits = _Held(), threading.Lock(), threading.Lock()
_queue = threading.Lock()  # held while waiting for `_state`, so that a fit which gives way cannot take it straight back


def _wait() -> GlobalState:
    with _queue:
        _state.acquire()
    return GlobalState.now()


@contextmanager
def turn() -> Iterator[None]:
    """Inside, no other thread of ours touches the global state, and afterwards it is as it was. Re-entrant."""
    if _held.outside:
        yield
        return
    _held.outside = _wait()
    try:
        yield
    finally:
        _leave()


def _leave() -> None:
    outside, _held.outside = _held.outside, None
    if outside:  # unless Ctrl-C came while this thread was waiting to have its turn back
        try:
            outside.restore()
        finally:
            _state.release()


@contextmanager
def long_turn() -> Iterator[None]:
    """A fit's turn. It gives way to short turns but never to another fit, which may borrow the same modules."""
    if _held.outside:
        yield
        return
    _fits.acquire()
    _held.is_fitting = True
    try:
        with turn():
            yield
    finally:
        _stop_fitting()


def _stop_fitting() -> None:
    if _held.is_fitting:
        _held.is_fitting = False
        _fits.release()


@contextmanager
def aside(for_fits: bool = False) -> Iterator[None]:
    """Inside, other threads have their turns, and this one's state is put away."""
    if not _held.outside:
        yield
        return
    own, for_fits = GlobalState.now(), for_fits and _held.is_fitting
    _leave()
    if for_fits:
        _stop_fitting()
    try:
        yield
    finally:
        if for_fits:
            _held.is_fitting = _fits.acquire()
        try:
            _held.outside = _wait()
        except KeyboardInterrupt:  # a method may catch it and go on to its checks, which need the turn
            _held.outside = _wait()
            raise
        finally:
            own.restore()


def give_way() -> None:
    """Between a fit's steps: let a waiting prediction go first."""
    if _held.is_fitting and _queue.locked():
        with aside():
            pass

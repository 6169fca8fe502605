"""Record what a function does to its inputs, as a `Graph`.

The record is taken below autograd, so a gradient computed inside the function is recorded with it. Storage is
tracked rather than tensors: views need no record, in-place operations become `WRITE`s, and whatever does not
depend on the inputs is computed now and enters as a constant. `make_fx` does a similar job, but its first use
in a process costs more than most whole fits.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from pyrometer.inference.engine.escapes import BRANCHES, NoEscape, tensors
from pyrometer.inference.engine.graph import WRITE, Buffer, Call, Graph, Untraceable, View
from pyrometer.inference.engine.guards import GUARDED, Guards, may_be_caught

aten = torch.ops.aten
_SHAPE_ONLY = {"empty_like", "full_like", "ones_like", "zeros_like", "is_same_size"}
_SHAPE_ONLY |= {"new_empty", "new_empty_strided", "new_full", "new_ones", "new_zeros"}
_SHAPE_ONLY |= {"rand_like", "randn_like", "randint_like"}
_FUSED = ("convolution", "rnn", "lstm", "grid_sampler", "attention")
_NEVER_RAISE = {"sum", "cat", "stack", "mv", "mm", "dot", "_to_copy", "select_backward", "slice_backward"}
_repeating = ContextVar("repeating", default=False)


class Random(Untraceable):
    """The function draws random numbers, which must first be made an input."""


class Interceptor(TorchDispatchMode):
    """A dispatch mode that does not import torch's compiler, which takes over a second."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def trace(fn: Callable[..., Tensor], inputs: Sequence[Tensor], varying: Sequence[bool]) -> Graph:
    """The graph of `fn(*inputs)`. Inputs are flat; those not `varying` will be the same for all chains."""
    recorder = Recorder()
    inputs = [value.clone() for value in inputs]
    buffers = [recorder.track(value, varies).buffer for value, varies in zip(inputs, varying, strict=True)]
    with NoEscape(recorder), recorder:
        output = recorder.guards.applied(fn(*inputs))
    if recorder.refusal:  # the function caught it, so this is the record of its handler
        raise recorder.refusal
    return Graph(
        buffers, recorder.calls, recorder.view(output), bool(recorder.guards.faults), recorder.catches
    ).pruned()


@contextmanager
def repeating() -> Iterator[None]:
    """A draw made inside is the same at every run, so a trace may hold it as a constant."""
    token = _repeating.set(True)
    try:
        yield
    finally:
        _repeating.reset(token)


def materialised(op: Any, args: Sequence[Any]) -> Sequence[Any]:
    """Autograd's symbolic zeros have no memory. Below a dispatch mode, arithmetic with a number would read it."""
    if op._overloadname == "Scalar" and isinstance(args[0], Tensor) and args[0]._is_zerotensor():
        return torch.zeros(args[0].shape, dtype=args[0].dtype, device=args[0].device), *args[1:]
    return args


def in_schema_order(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    return [*args, *(kwargs.get(name, default) for name, default in _defaults(op)[len(args) :])]


@cache
def _is_composite(op: Any) -> bool:
    keys = torch._C.DispatchKey
    return op.has_kernel_for_dispatch_key(keys.CompositeImplicitAutograd) and not op.has_kernel_for_dispatch_key(
        keys.CPU
    )


@cache
def _defaults(op: Any) -> list[tuple[str, Any]]:
    return [(each.name, each.default_value) for each in op._schema.arguments]


@cache
def is_random(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags


@cache
def _reads_no_values(op: Any) -> bool:
    return op.is_view or torch.Tag.inplace_view in op.tags or op.overloadpacket.__name__ in _SHAPE_ONLY


@cache
def _may_raise(op: Any) -> bool:
    return op.overloadpacket.__name__ not in _NEVER_RAISE and torch.Tag.pointwise not in op.tags


def by_schema(op: Any, ordered: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
    """The inverse of `in_schema_order`."""
    named = list(zip(op._schema.arguments, ordered, strict=True))
    return [arg for each, arg in named if not each.kwarg_only], {e.name: arg for e, arg in named if e.kwarg_only}


def _key(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)


class Recorder(Interceptor):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.buffers: dict[int, Buffer] = {}
        self.alive: list[Any] = []  # a freed storage's key could be used again
        self.guards = Guards(self.tracks, self.view)
        self.busy = self.catches = False
        self.refusal: Exception | None = None

    def refused(self, error: Exception) -> Exception:
        self.refusal = self.refusal or error
        return error

    def require_within(self, value: Tensor, low: int, high: int) -> Tensor:
        self._note_handlers()
        return self.guards.within(value, low, high)

    def tracks(self, tensor: Tensor) -> bool:
        buffer = self.buffers.get(_key(tensor))
        return buffer is not None and buffer.data is None

    def track(self, tensor: Tensor, varying: bool) -> View:
        """Give the tensor's storage a new buffer."""
        if tensor.layout != torch.strided or tensor.is_complex():
            raise Untraceable("it makes sparse or complex tensors from latents")
        storage = tensor.untyped_storage()
        self.alive.append(storage)
        self.buffers[_key(tensor)] = Buffer(storage.nbytes() // tensor.element_size(), tensor.dtype, varying)
        return self.view(tensor)

    def view(self, tensor: Tensor) -> View:
        if _key(tensor) not in self.buffers:
            constant = self.track(tensor, varying=False).buffer
            constant.data = tensor.detach().as_strided((constant.size,), (1,), 0)
        buffer = self.buffers[_key(tensor)]
        if buffer.dtype != tensor.dtype:
            raise Untraceable("it reads one storage as two dtypes")
        return View(buffer, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        was_busy, self.busy = self.busy, True
        try:
            return self._dispatch(op, materialised(op, args), kwargs or {})
        except Untraceable as error:
            self.refused(error)
            raise
        finally:
            self.busy = was_busy

    def _dispatch(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = op.overloadpacket.__name__
        if is_random(op):
            given = [] if name in _SHAPE_ONLY else tensors([*args, *kwargs.values()])
            if not _repeating.get() or any(map(self.tracks, given)):
                raise Random(f"it draws random numbers by {name}")
        if _is_composite(op):  # it arrives whole from another mode, and may copy although it is marked as a view
            with self:
                return op.decompose(*args, **kwargs)
        if _reads_no_values(op):
            return op(*args, **kwargs)
        tracked = any(self.tracks(tensor) for tensor in tensors([*args, *kwargs.values()]))
        if op._schema.is_mutable:
            return self._mutate(op, args, kwargs, tracked)
        return self._record(op, args, kwargs) if tracked else op(*args, **kwargs)

    def _record(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = op.overloadpacket.__name__
        if _may_raise(op):
            self._note_handlers()
        if name == "_linalg_check_errors":
            return self._require_factorised(args[0])
        if name == "_is_all_true":  # validate_args=True
            with self:
                self.guards.forbid(~args[0])
            return torch.ones((), dtype=torch.bool)
        if any(kind in name for kind in _FUSED):
            raise Untraceable(f"its time goes to torch's own {name} kernel, which tracing cannot speed up")
        self._refuse_dynamic(op, args)
        if kwargs.get("check_errors"):
            result = self._record(op, args, kwargs | {"check_errors": False})
            self._require_factorised(result[-1])
            return result
        ordered = in_schema_order(op, args, kwargs)
        if name in GUARDED:
            named = {key: arg for (key, _), arg in zip(_defaults(op), ordered, strict=True)}
            with self:
                harmless = self.guards.harmless(name, named)
            if harmless:
                self._note_handlers()
                ordered = list((named | harmless).values())
                args, kwargs = by_schema(op, ordered)
        try:
            result = op(*args, **kwargs)
        except Exception as error:
            if may_be_caught(trace.__code__):
                self.refused(error)
            raise
        outputs = tensors([result])
        if not outputs:
            raise Untraceable(BRANCHES)
        if _key(outputs[0]) not in {_key(tensor) for tensor in tensors(ordered)}:
            call = Call(op, [self._argument(arg) for arg in ordered], [])
            varying = any(view.buffer.varying for view in call.views())
            call.outputs = [self.track(output, varying) for output in outputs]
            self.calls.append(call)
        return result

    def _note_handlers(self) -> None:
        self.catches = self.catches or may_be_caught(trace.__code__)

    def _require_factorised(self, info: Tensor) -> None:
        buffer = self.view(info).buffer
        next(call for call in reversed(self.calls) if any(out.buffer is buffer for out in call.outputs)).checked = True
        with self:
            self.guards.forbid(info != 0)

    def _refuse_dynamic(self, op: Any, args: Sequence[Any]) -> None:
        if torch.Tag.dynamic_output_shape in op.tags:
            shaping = tensors(args)
            if op is aten.index.Tensor:
                shaping = [index for index in tensors(args[1:]) if index.dtype == torch.bool]
            elif op is aten.masked_select.default:
                shaping = [args[1]]
            if any(self.tracks(tensor) for tensor in shaping):
                raise Untraceable("the shape of one of its tensors depends on a latent's value")

    def _argument(self, arg: Any) -> Any:
        if isinstance(arg, list | tuple):
            return [self._argument(item) for item in arg]
        return self.view(arg) if isinstance(arg, Tensor) and arg.layout == torch.strided else arg

    def _mutate(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], tracked: bool) -> Any:
        name = op.overloadpacket.__name__
        targets = tensors([kwargs.get("out", args[0] if args else None)])
        if not tracked:
            for target in targets:
                self._snapshot(target)
            return op(*args, **kwargs)
        if not name.endswith("_") or len(targets) != 1:
            raise Untraceable(f"it calls {name} with out=")
        target, value = targets[0], self._new_value(op, args, kwargs)
        call = Call(WRITE, [self.view(target), self.view(value)], [])
        self._snapshot(target)
        target.copy_(value)
        buffer = self.track(target, any(view.buffer.varying for view in call.views())).buffer
        call.outputs = [View.dense(buffer, [buffer.size])]
        self.calls.append(call)
        return target

    def _new_value(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        """What an in-place operation would leave in its first argument."""
        name = op.overloadpacket.__name__
        if name in ("copy_", "fill_", "zero_"):
            value = 0 if name == "zero_" else args[1]
            return value if isinstance(value, Tensor) else args[0].new_full((), value)
        if name in ("index_put_", "_index_put_impl_"):
            mask, value, accumulate = args[1][0], args[2], len(args) > 3 and args[3]
            lone_mask = len(args[1]) == 1 and mask.dtype == torch.bool and mask.shape == args[0].shape
            if lone_mask and value.numel() == 1 and not accumulate:  # x[mask] = value
                return self._record(aten.where.self, (mask, value.reshape(()), args[0]), {})
            return self._record(aten.index_put.default, args[:4], {})
        family = getattr(aten, name[:-1], None) or getattr(aten, name.replace("__i", "__"))
        overload = {"pow_": f"Tensor_{op._overloadname}"}.get(name, op._overloadname)
        return self._record(getattr(family, overload), args, kwargs)

    def _snapshot(self, tensor: Tensor) -> None:
        """Earlier calls keep a constant's present values, however it changes from here on."""
        buffer = self.buffers.get(_key(tensor))
        if buffer is not None and buffer.data is not None:
            buffer.data = buffer.data.clone()
            del self.buffers[_key(tensor)]

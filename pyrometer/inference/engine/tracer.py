"""Record what a function does to its inputs, as a `Graph`.

The record is taken below autograd, so a gradient computed inside the function is recorded with it. Storage is
tracked rather than tensors: views need no record, in-place operations become `WRITE`s, and whatever does not
depend on the inputs is computed now and enters as a constant. `make_fx` does a similar job, but its first use
in a process costs more than most whole fits.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from pyrometer.inference.engine.escapes import BRANCHES, NoEscape, tensors
from pyrometer.inference.engine.graph import WRITE, Buffer, Call, Graph, Untraceable, View
from pyrometer.inference.engine.guards import Guards, may_be_caught
from pyrometer.inference.engine.schemas import by_schema, materialised, schema_of

aten = torch.ops.aten
_LARGE = 1024  # elements
_repeating = ContextVar("repeating", default=False)


class Random(Untraceable):
    """The function draws random numbers, which must first be made an input."""


class Interceptor(TorchDispatchMode):
    """A dispatch mode that does not import torch's compiler, which takes over a second."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def trace(
    fn: Callable[..., Tensor], inputs: Sequence[Tensor], varying: Sequence[bool], recorder: "Recorder | None" = None
) -> Graph:
    """The graph of `fn(*inputs)`. Inputs are flat; those not `varying` will be the same for all chains."""
    recorder = recorder or Recorder()
    inputs = [value.clone() for value in inputs]
    buffers = [recorder.track(value, varies).buffer for value, varies in zip(inputs, varying, strict=True)]
    with NoEscape(recorder), recorder:
        output = recorder.guards.applied(fn(*inputs))
    if recorder.refusal:  # the function caught it, so this is the record of its handler
        raise recorder.refusal
    graph = Graph(
        buffers, recorder.calls, recorder.view(output), bool(recorder.guards.faults), recorder.catches
    ).pruned()
    del recorder.guards  # or their cycle would leave all the run's tensors to the garbage collector
    if any(output.buffer.dtype == torch.float32 for call in graph.calls for output in call.outputs):
        graph.dtype = torch.float32
    return graph


@contextmanager
def repeating() -> Iterator[None]:
    """A draw made inside is the same at every run, so a trace may hold it as a constant."""
    token = _repeating.set(True)
    try:
        yield
    finally:
        _repeating.reset(token)


def storage_key(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata if tensor.layout is torch.strided else id(tensor)


def flattened(tensor: Tensor) -> Tensor:
    """The whole of its storage."""
    return tensor.detach().as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)


class Recorder(Interceptor):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.buffers: dict[int, Buffer] = {}
        self.alive: list[Any] = []  # a freed storage's key could be used again
        self.guards = Guards(self.tracks, self.view)
        self.busy = self.catches = False
        self.runs_python = False  # in its backward pass
        self.refusal: Exception | None = None

    def refused(self, error: Exception) -> Exception:
        self.refusal = self.refusal or error
        return error

    def require_within(self, value: Tensor, low: int, high: int) -> Tensor:
        self._note_handlers()
        return self.guards.within(value, low, high)

    def tracks(self, tensor: Tensor) -> bool:
        buffer = self.buffers.get(storage_key(tensor))
        return buffer is not None and buffer.data is None

    def track(self, tensor: Tensor, varying: bool) -> View:
        """Give the tensor's storage a new buffer."""
        dtype = tensor.dtype
        if tensor.layout is not torch.strided or dtype.is_complex:
            raise Untraceable("it makes sparse or complex tensors from latents")
        storage = tensor.untyped_storage()
        buffer = self.buffers[storage._cdata] = Buffer(storage.nbytes() // dtype.itemsize, dtype, varying)
        self.alive.append(storage if buffer.size < _LARGE else StorageWeakRef(storage))
        return View(buffer, tuple(tensor.shape), tensor.stride(), tensor.storage_offset())  # type: ignore[arg-type]

    def view(self, tensor: Tensor) -> View:
        buffer = self.buffers.get(storage_key(tensor)) or self._constant(tensor)
        if buffer.dtype is not tensor.dtype:
            raise Untraceable("it reads one storage as two dtypes")
        return View(buffer, tuple(tensor.shape), tensor.stride(), tensor.storage_offset())  # type: ignore[arg-type]

    def _constant(self, tensor: Tensor) -> Buffer:
        buffer = self.track(tensor, varying=False).buffer
        buffer.data = flattened(tensor)
        return buffer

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
        schema = schema_of(op)
        if schema.is_random:
            given = [] if schema.reads_shapes_only else tensors([*args, *kwargs.values()])
            if not _repeating.get() or any(map(self.tracks, given)):
                raise Random(f"it draws random numbers by {schema.name}")
        if schema.is_composite:  # it arrives whole from another mode, and may copy although it is marked as a view
            with self:
                return op.decompose(*args, **kwargs)
        if schema.is_view:
            return op(*args, **kwargs)
        tracked = not schema.reads_shapes_only and any(map(self.tracks, tensors([*args, *kwargs.values()])))
        if schema.is_mutable and not schema.reads_shapes_only:
            return self._mutate(op, args, kwargs, tracked)
        return self._record(op, args, kwargs) if tracked else self._untracked(op, args, kwargs)

    def _untracked(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return op(*args, **kwargs)

    def _record(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        schema = schema_of(op)
        name = schema.name
        if schema.may_raise:
            self._note_handlers()
        if name == "_linalg_check_errors":
            return self._require_factorised(args[0])
        if name == "_is_all_true":  # validate_args=True
            with self:
                self.guards.forbid(~args[0])
            return torch.ones((), dtype=torch.bool)
        if schema.is_fused:
            raise Untraceable(f"its time goes to torch's own {name} kernel, which tracing cannot speed up")
        if schema.is_dynamic:
            self._refuse_dynamic(op, args)
        if kwargs.get("check_errors"):
            result = self._record(op, args, kwargs | {"check_errors": False})
            self._require_factorised(result[-1])
            return result
        ordered = schema.ordered(args, kwargs)
        if schema.is_guarded and (name != "div" or kwargs):  # a true quotient never raises
            named = dict(zip(schema.names, ordered, strict=True))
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
        call = Call(op, list(map(self._argument, ordered)), [])
        read = [view[0] for view in call.views()]
        if self.buffers.get(storage_key(outputs[0])) not in read:
            varying = any(buffer.varying for buffer in read)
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
        shaping = tensors(args)
        if op is aten.index.Tensor:
            shaping = [index for index in tensors(args[1:]) if index.dtype == torch.bool]
        elif op is aten.masked_select.default:
            shaping = [args[1]]
        if any(self.tracks(tensor) for tensor in shaping):
            raise Untraceable("the shape of one of its tensors depends on a latent's value")

    def _argument(self, arg: Any) -> Any:
        if isinstance(arg, Tensor):
            return self.view(arg) if arg.layout is torch.strided else arg
        return list(map(self._argument, arg)) if isinstance(arg, (list, tuple)) else arg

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
        buffer = self.buffers.get(storage_key(tensor))
        if buffer is not None and buffer.data is not None:
            buffer.data = buffer.data.clone()
            del self.buffers[storage_key(tensor)]

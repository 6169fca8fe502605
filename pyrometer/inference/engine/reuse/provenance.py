"""Where a trace's constants came from, and a file of the trace that says so in place of their values."""

import io
import pickle
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload

from pyrometer.inference.engine.escapes import tensors
from pyrometer.inference.engine.graph import Buffer, View
from pyrometer.inference.engine.reuse.transcript import Opaque, Transcript
from pyrometer.inference.engine.schemas import schema_of
from pyrometer.inference.engine.tracer import Recorder, flattened, storage_key

_MOST_NUMBERS = 64  # distinct Python floats; more than a model's own constants, and so its data
_LONGEST_CYCLE = 16


class Later:
    """Is written as a call, and so is read back as that call's result."""

    def __init__(self, fn: Callable[..., Any], *args: Any) -> None:
        self.call = fn, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self.call


class _Met(NamedTuple):
    """One of a transcript's tensors."""

    number: int


class Provenance(Recorder):
    """A recorder that also notes how each constant is made, when its memory changes, and which values torch reads.

    Its `clock` orders these. A constant must be a transcript's tensor as that is in the end, or else be made of such
    by torch, as in the backward pass.
    """

    def __init__(self, transcript: Transcript) -> None:
        super().__init__()
        self.transcript, self.clock = transcript, 0
        self.makers: dict[int, tuple[int, Any, Any, Any, int, Tensor]] = {}
        self.writes: dict[int, list[int]] = defaultdict(list)
        self.taken: dict[Buffer, tuple[Tensor, int]] = {}
        self.read: list[tuple[Tensor, int]] = []
        self.values: list[Any] = []  # of those that were read
        self._met: dict[int, int] = {}
        self._found: dict[tuple[int, bool], Any] = {}

    def _dispatch(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self.clock += 1
        if self.transcript.is_between_calls and not schema_of(op).is_view:  # it was called unseen, as by TorchScript
            self.transcript.is_opaque = True
        return super()._dispatch(op, args, kwargs)

    def _constant(self, tensor: Tensor) -> Buffer:
        buffer = super()._constant(tensor)
        self.taken[buffer] = tensor, self.clock
        return buffer

    def _untracked(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        outputs = tensors([result])
        for number, output in enumerate(outputs):
            self.makers.setdefault(storage_key(output), (self.clock, op, args, kwargs, number, output))
        if not (outputs or schema_of(op).reads_shapes_only):
            self.read += [(each, self.clock) for each in tensors(args)]
            self.values += [each.tolist() for each in tensors(args)]
        return result

    def _snapshot(self, tensor: Tensor) -> None:
        self.writes[storage_key(tensor)].append(self.clock)
        super()._snapshot(tensor)

    def as_it_was(self, tensor: Tensor, clock: int) -> Later:
        """How another run's transcript gives what `tensor` held then."""
        return Later(
            _strided, self.storage(tensor, clock), tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
        )

    def storage(self, tensor: Tensor, clock: int) -> Later:
        self._met = self._met or {storage_key(each): number for number, each in enumerate(self.transcript.tensors)}
        key, writes = storage_key(tensor), self.writes.get(storage_key(tensor), [])
        is_final = key in self._met and all(write < clock for write in writes)
        if not is_final and any(write < clock for write in writes):
            raise Opaque
        if (key, is_final) not in self._found:
            made = _Met(self._met[key]) if is_final else self._made(tensor)
            self._found[key, is_final] = Later(_whole, made, tensor.dtype, len(flattened(tensor)))
        return self._found[key, is_final]

    def _made(self, tensor: Tensor) -> Later:
        if storage_key(tensor) not in self.makers:  # torch wrapped a plain number, as for x[t] = 0
            if storage_key(tensor) in self.writes or flattened(tensor).tolist() not in ([0], [1]):
                raise Opaque
            return Later(_number, tensor.item(), tensor.dtype)
        clock, op, args, kwargs, number, _ = self.makers[storage_key(tensor)]
        argument = partial(self._later, clock, schema_of(op).reads_shapes_only)
        return Later(_output, op, argument(args), {name: argument(arg) for name, arg in kwargs.items()}, number)

    def _later(self, clock: int, is_blank: bool, arg: Any) -> Any:
        if isinstance(arg, list | tuple):
            return [self._later(clock, is_blank, item) for item in arg]
        if isinstance(arg, Tensor) and is_blank:
            return Later(_blank, tuple(arg.shape), arg.stride(), arg.dtype)
        return self.as_it_was(arg, clock) if isinstance(arg, Tensor) else arg


def _whole(tensor: Tensor, dtype: torch.dtype, size: int) -> Tensor:
    flat = flattened(tensor)
    if (flat.dtype, len(flat)) != (dtype, size):
        raise Opaque
    return flat


def _strided(flat: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
    return flat.as_strided(shape, strides, offset)


def _number(value: float, dtype: torch.dtype) -> Tensor:
    return torch.tensor(value, dtype=dtype)


def _blank(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype)


def _output(op: Any, args: list[Any], kwargs: dict[str, Any], number: int) -> Tensor:
    return tensors([op(*args, **kwargs)])[number]


def _cycle(numbers: Tensor) -> list[float]:
    """Plain numbers that change from step to step are data, unless they come round, as a solver's weights do."""
    if numbers.layout is torch.strided and numbers.ndim == 1 and numbers.dtype == torch.float64:
        for period in range(1, min(_LONGEST_CYCLE, len(numbers) // 4) + 1):
            if torch.equal(numbers[period:].view(torch.int64), numbers[:-period].view(torch.int64)):
                return numbers[:period].tolist()
    raise Opaque


def _cycled(cycle: list[float], length: int) -> Tensor:
    return torch.tensor((cycle * length)[:length], dtype=torch.float64)


def _operation(name: str) -> Any:
    return attrgetter(name)(torch.ops)


class _Writer(pickle.Pickler):
    def __init__(self, file: io.BytesIO, provenance: Provenance) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.provenance = provenance
        self.numbers: set[float] = set()

    def persistent_id(self, value: Any) -> int | None:
        if type(value) is float:
            self.numbers.add(value)
        return value.number if type(value) is _Met else None

    def reducer_override(self, value: Any) -> Any:
        if type(value) is View:
            return View, tuple(value)
        if len(self.numbers) > _MOST_NUMBERS:
            raise Opaque
        if isinstance(value, Tensor):
            return _cycled, (_cycle(value), len(value))
        if isinstance(value, OpOverload):
            return _operation, (str(value),)
        if type(value) is Buffer and value in self.provenance.taken:
            data = self.provenance.storage(*self.provenance.taken[value])
            return Buffer, (value.size, value.dtype, value.varying, data)
        return NotImplemented


def written(value: Any, provenance: Provenance) -> bytes:
    """`value`, with no tensor's values. Raises `Opaque` if some could not be found again."""
    file = io.BytesIO()
    try:
        _Writer(file, provenance).dump(value)
    except (RecursionError, TypeError, pickle.PicklingError) as error:
        raise Opaque from error
    return file.getvalue()


def read(content: bytes, transcript: Transcript) -> Any:
    """What was `written`, with the constants of this run. The cache is trusted: it holds machine code, too."""

    class Reader(pickle.Unpickler):
        def persistent_load(self, number: int) -> Tensor:
            return transcript.tensors[number]

    return Reader(io.BytesIO(content)).load()

"""The ways out of torch that bypass the dispatcher, and would freeze a value in a trace silently."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from pyrometer.inference.engine.graph import Untraceable

BRANCHES = "it reads a latent's value in Python (an if, item(), tolist() or numpy())"
_READS = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.__float__, Tensor.__int__}
_READS |= {Tensor.data_ptr, Tensor.untyped_storage, Tensor.storage, Tensor.__reduce_ex__, Tensor.apply_, Tensor.map_}
_FROM_LISTS = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, Tensor.new)
_QUANTILES = {torch.quantile, torch.nanquantile, Tensor.quantile, Tensor.nanquantile}
BACKWARD = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)
_WATCHED = {*_READS, *_FROM_LISTS, *_QUANTILES, *BACKWARD, Tensor.__getitem__, F.one_hot, Tensor.register_hook}


def tensors(values: Sequence[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += [item for item in value if isinstance(item, Tensor)]
    return found


class NoEscape(TorchFunctionMode):
    """Refuses a read of any tensor that the recorder tracks, but for two that can be put as operations."""

    def __init__(self, recorder: Any) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _WATCHED or self.recorder.busy:
            return func(*args, **kwargs) if kwargs else func(*args)
        kwargs = kwargs or {}
        if func is Tensor.__getitem__ and (indices := self._scalar_lookup(*args)):
            return torch.ops.aten.index(args[0], indices)
        if func is F.one_hot and (classes := [*args, *kwargs.values(), -1][1]) > 0 and self.recorder.tracks(args[0]):
            # Torch's own reads the values in Python, to check their range.
            labels = self.recorder.require_within(args[0], 0, classes - 1)
            return (labels[..., None] == torch.arange(classes, device=labels.device)).long()
        if func in _QUANTILES and isinstance(q := kwargs.get("q", args[1:2] and args[1]), Tensor):
            self.recorder.require_within(q.detach(), 0, 1)  # torch skips this check under a dispatch mode
        if func in BACKWARD:
            return self._backward(func, args, kwargs)
        if func is Tensor.register_hook:
            return func(args[0], self._watched(*args[1:], **kwargs))
        read = args[:1] if func in _READS else []
        if func in _FROM_LISTS:
            read = tree_leaves([each for each in (*args, *kwargs.values()) if isinstance(each, list | tuple)])
        if any(self.recorder.tracks(tensor) for tensor in tensors(read)):
            raise self.recorder.refused(Untraceable(BRANCHES))
        return func(*args, **kwargs)

    def _backward(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """A mode is off inside the function that it handles, so it is put back around each `backward` in Python."""
        hooks = []
        for node in _python_nodes(tensors(args[:1])):
            self.recorder.runs_python = True
            hooks += [node.register_prehook(self._resume), node.register_hook(self._pause)]
        try:
            return func(*args, **kwargs)
        finally:
            for hook in hooks:
                hook.remove()

    def _resume(self, *_: Any) -> None:
        self.__enter__()

    def _pause(self, *_: Any) -> None:
        self.__exit__(None, None, None)

    def _watched(self, hook: Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
        def watched(gradient: Tensor) -> Any:
            with self:
                return hook(gradient)

        return watched

    def _scalar_lookup(self, base: Tensor, index: Any) -> list[Tensor | None] | None:
        """`means[z]` for a scalar z, as a list of indices. Torch would turn z into a Python int."""
        if type(index) is int:
            return None
        parts = list(index) if isinstance(index, tuple) else [index]
        scalars = [part for part in tensors(parts) if not part.ndim and part.dtype == torch.int64]
        if not any(self.recorder.tracks(scalar) for scalar in scalars):
            return None
        indices: list[Tensor | None] = []
        for part in parts:
            if isinstance(part, Tensor):
                indices.append(part)
            elif part is Ellipsis or part == slice(None):
                indices += [None] * (base.ndim - len(parts) + 1 if part is Ellipsis else 1)
            else:
                return None
        return indices


def _python_nodes(outputs: Sequence[Tensor]) -> Iterator[Any]:
    """The `autograd.Function`s that the gradient of `outputs` passes through."""
    waiting, seen = [output.grad_fn for output in outputs], set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            if isinstance(node, BackwardCFunction):
                yield node

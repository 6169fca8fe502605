"""Which sites each tensor was computed from, followed through one run of a model."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

# These hand a tensor's value to Python, where it cannot be followed.
_EXITS = frozenset(
    {"__array__", "__bool__", "__contains__", "__float__", "__format__", "__index__", "__int__"}
    | {"allclose", "equal", "is_nonzero", "item", "numpy", "tolist"}
)


class Influence(TorchFunctionMode):
    """While active, passes the marks of each operation's arguments on to its results.

    `escaped` holds the marks of values that reached Python, as in `if z:`. They may affect anything later.
    """

    def __init__(self) -> None:
        super().__init__()
        self.escaped: frozenset[str] = frozenset()
        self._marks: dict[int, tuple[Tensor, frozenset[str]]] = {}  # holding a tensor keeps its id its own
        self._written: dict[int, frozenset[str]] = {}  # by storage, which views share

    def mark(self, tensor: Tensor, names: frozenset[str]) -> None:
        self._marks[id(tensor)] = tensor, names

    def of(self, tensor: Tensor) -> frozenset[str]:
        names = self._marks.get(id(tensor), (tensor, frozenset()))[1]
        return names | self._written.get(_storage(tensor), frozenset()) if self._written else names

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        names = frozenset[str]().union(*map(self.of, _tensors((args, list((kwargs or {}).values())))))
        if names:
            name = getattr(func, "__name__", "")
            if name in _EXITS:
                self.escaped |= names
            if name == "__setitem__" or (name.endswith("_") and args and result is args[0]):
                self._written[_storage(args[0])] = names
                self.mark(args[0], names)
            if name == "broadcast_tensors":
                for tensor, source in zip(result, _tensors(args), strict=True):
                    self.mark(tensor, self.of(source))
                return result
            for tensor in _tensors(result):
                if not any(tensor is given for given in _tensors(args)):
                    self.mark(tensor, names)
        return result


def _storage(tensor: Tensor) -> int:
    return id(tensor) if tensor.is_sparse else tensor.untyped_storage().data_ptr()


def _tensors(tree: Any) -> Iterator[Tensor]:
    if isinstance(tree, Tensor):
        yield tree
    elif isinstance(tree, slice):
        yield from _tensors((tree.start, tree.stop, tree.step))
    elif isinstance(tree, tuple | list):
        for branch in tree:
            yield from _tensors(branch)

"""Control flow between `Batched` calls. It runs as Python on `Packed`s, and becomes machine code in a `Routine`."""

from collections.abc import Callable, Hashable

from pyrometer.inference.engine.packed import Packed, Staged

State = tuple[Packed, ...]


def unless(flag: str, done: Packed, otherwise: Callable[[], Packed]) -> Packed:
    """`done` if every chain has this field of it set, or else `otherwise()`, which has the same fields."""
    if isinstance(done, Staged):
        return done.script.unless(flag, done, otherwise)
    return done if all(done.listed(flag)) else otherwise()


def repeated(count: Packed, step: Callable[..., State], *state: Packed) -> State:
    """`state = step(*state)`, as many times as the shared scalar `count` says."""
    if isinstance(count, Staged):
        return count.script.repeated(count, step, state)
    for _ in range(int(count.flat.item())):
        state = step(*state)
    return state


def subroutine(name: Hashable, fn: Callable[..., Packed], *args: Packed) -> Packed:
    """`fn(*args)`. Its code is written once for each `name`, so `fn` may use no `Packed` but its arguments."""
    return args[0].script.subroutine(name, fn, args) if isinstance(args[0], Staged) else fn(*args)

"""Control flow between `Batched` calls. It runs as Python on `Packed`s, and becomes machine code in a `Routine`."""

from collections.abc import Callable, Hashable

from pyrometer.inference.engine.packed import Packed, Staged

State = tuple[Packed, ...]


def unless(tested: Packed, flag: str, done: Packed, otherwise: Callable[[], Packed]) -> Packed:
    """`done` if every chain has that flag of `tested` set, or else `otherwise()`, which has the same fields."""
    if isinstance(done, Staged):
        return done.script.unless(tested, flag, done, otherwise)
    return done if all(tested.listed(flag)) else otherwise()


def until(flag: str, step: Callable[..., State], *state: Packed) -> State:
    """`state = step(*state)`, until every chain has that flag of its first part set."""
    if isinstance(state[0], Staged):
        return state[0].script.until(flag, step, state)
    while not all(state[0].listed(flag)):
        state = step(*state)
    return state


def repeated(count: Packed, step: Callable[..., State], *state: Packed) -> State:
    """`state = step(*state)`, as many times as the first field of `count` says, alike for all chains."""
    if isinstance(count, Staged):
        return count.script.repeated(count, step, state)
    for _ in range(int(count.flat.flatten()[0])):
        state = step(*state)
    return state


def subroutine(name: Hashable, fn: Callable[..., Packed], *args: Packed) -> Packed:
    """`fn(*args)`. Its code is written once for each `name`, so `fn` may use no `Packed` but its arguments."""
    return args[0].script.subroutine(name, fn, args) if isinstance(args[0], Staged) else fn(*args)

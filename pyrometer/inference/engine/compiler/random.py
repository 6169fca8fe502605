"""Random numbers in machine code, with a stream for each lane.

The generator is SplitMix64 (Steele, Lea and Flood 2014), and normal draws are by Box and Muller (1958).
"""

import ctypes
from collections.abc import Callable
from functools import cache
from math import pi

import torch
from torch import Tensor

from pyrometer.inference.engine.compiler import jit, special
from pyrometer.inference.engine.compiler.code import Code, Index, Lanes, Module, Variable, bits_of
from pyrometer.threads import mapped

DRAW = "void @draw(ptr {state}, ptr {out}, i64 {pairs}, i64 {uniforms})"
_LANES, _PIECE = 8, 1 << 14  # vectors that one thread draws at a time
_GAMMA = 0x9E3779B97F4A7C15 - (1 << 64)
_MIXING = ((30, 0xBF58476D1CE4E5B9 - (1 << 64)), (27, 0x94D049BB133111EB - (1 << 64)))


def _uniform(state: Variable) -> Lanes:
    """Strictly between 0 and 1."""
    bits = state.get().on_bits(("add", _GAMMA))
    state.set(bits)
    for shift, factor in _MIXING:
        bits = bits.on_bits(("xor", bits.on_bits(("lshr", shift))), ("mul", factor))
    bits = bits.on_bits(("xor", bits.on_bits(("lshr", 31))))
    return bits.on_bits(("lshr", 12), ("or", bits_of(1.0))) - (1 - 2.0**-53)


@cache
def generator(lanes: int) -> dict[str, str]:
    """The parts of a module that define `DRAW`. It writes twice `pairs` normal draws, and then the uniform ones."""
    module = Module(lanes)
    code = Code(module, inline=True)

    def store(value: Lanes, row: Index) -> None:
        address = code.pure(f"getelementptr {module.reals}, ptr %out, i64 {row}")
        code.do(f"store {module.reals} {value.real}, ptr {address}, align 8")

    state, pairs = code.variable(Lanes(code, code.fresh(f"load {module.reals}, ptr %state, align 8"))), "%pairs"
    with code.loop(Index(code, pairs)) as pair:
        radius = (-2 * special.log(_uniform(state))).intrinsic("sqrt")
        sine = pi * special.sine(_uniform(state) - 0.5)  # of half the angle
        store(radius * (1 - 2 * sine * sine), pair * 2)
        store(radius * 2 * sine * special.at_least(1 - sine * sine, 0).intrinsic("sqrt"), pair * 2 + 1)
    with code.loop(Index(code, "%uniforms")) as number:
        store(_uniform(state), Index(code, pairs) * 2 + number)
    code.do(f"store {module.reals} {state.get().real}, ptr %state, align 8")
    signature = DRAW.format(state="%state", out="%out", pairs=pairs, uniforms="%uniforms")
    return module.parts | {DRAW: code.define(f"{signature} noinline")}


@cache
def _compiled() -> tuple[Callable[..., None], object]:
    """`DRAW`, and the engine that keeps it alive."""
    engine = jit.load("\n".join(generator(_LANES).values()))
    signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
    return signature(engine.get_function_address("draw")), engine


def drawn(normals: int, uniforms: int) -> tuple[Tensor, Tensor]:
    """So many of each, seeded from torch's generator. They do not depend on the number of threads."""
    draw, pairs, singles = _compiled()[0], -(-normals // (2 * _LANES)), -(-uniforms // _LANES)
    normal, uniform = (torch.empty(rows, _LANES, dtype=torch.float64) for rows in (2 * pairs, singles))
    jobs = [(part, len(part) // 2, 0) for part in normal.split(_PIECE)]
    jobs += [(part, 0, len(part)) for part in uniform.split(_PIECE)]
    seeded = [(state, *job) for state, job in zip(seeds(len(jobs), _LANES), jobs, strict=True)]
    mapped(lambda job: draw(job[0].data_ptr(), job[1].data_ptr(), *job[2:]), seeded)
    return normal.flatten()[:normals], uniform.flatten()[:uniforms]


def seeds(groups: int, lanes: int) -> Tensor:
    return torch.randint(-(2**63), 2**63 - 1, (groups, lanes))

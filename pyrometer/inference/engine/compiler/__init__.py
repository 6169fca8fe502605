"""From a `Graph` to machine code in which each chain is one lane of a float64 vector.

With chains as lanes every operation vectorises, gathers and triangular solves included, and no chain's
arithmetic depends on how many others run beside it. The stages:

    loops              a Python loop's steps, rolled up again
    folding            a Gaussian likelihood's rows, reduced to as many as it has columns
    rules, pointwise   what each ATen operation means, as statements over loops (`lowering`)
    schedule           which statements share a loop, and where their buffers live
    emit, matrix       loops as LLVM text, written with `code` and `special`
    ir_module          the whole program's text, and where its constants and inputs lie
    jit, program       LLVM's machine code, cached on `disk`, and the calls into it

An operation with no rule is left to torch, between two stretches of compiled code.
"""

from pyrometer.inference.engine.compiler.ir_module import IRModule, listed
from pyrometer.inference.engine.compiler.program import Compiled

__all__ = ["Compiled", "IRModule", "listed"]

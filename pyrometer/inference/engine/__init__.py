"""Run a torch function, written for one chain, on many chains at once and without its Python.

`Batched(fn)` records the operations of one call (`tracer`), turns them into vector machine code with a lane
for each chain (`compiler`), and checks that code against `fn` itself. Where a step fails it moves down:

    compiled   machine code in float64, made by LLVM in this process
    traced     the recorded operations, each batched by `torch.vmap`; on a GPU, replayed as a CUDA graph
    plain      `fn` itself, a chain at a time

`Reusable` keeps a long trace for later fits. `CachedKernel` does so for a sampler's own steps, and a `Routine`
strings such calls together: in machine code, with a thread for each group of chains, if all of them are compiled.
"""

from pyrometer.inference.engine.batched import Batched
from pyrometer.inference.engine.cached_kernel import CachedKernel
from pyrometer.inference.engine.packed import Layout, Packed
from pyrometer.inference.engine.reuse import Reusable
from pyrometer.inference.engine.routine import Routine

__all__ = ["Batched", "CachedKernel", "Layout", "Packed", "Reusable", "Routine"]

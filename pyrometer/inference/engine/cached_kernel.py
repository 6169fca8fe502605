"""pyrometer's own functions on the engine. They hold no model, so their code can be kept for the next process."""

import json
import time
from functools import cache
from pathlib import Path
from typing import get_type_hints

import torch
from torch import Tensor

from pyrometer.inference.engine.batched import Batched, Program
from pyrometer.inference.engine.compiler import Compiled, IRModule, disk
from pyrometer.inference.engine.noise import Supply
from pyrometer.inference.engine.packed import Layout

_IMPORTED = time.time()


class CachedKernel(Batched):
    """`Batched`, for a function in `pyrometer.inference` that depends on its arguments alone.

    It is traced once for each shape, and then read from the disk: tracing a sampler's steps would take a fifth of
    a small fit. Its tiers are compared by the tests, and not at each use.
    """

    checked = False

    def _choose(self, flats: list[Tensor], chains: int) -> Program:
        if flats[0].device.type != "cpu":
            return super()._choose(flats, chains)
        shapes = [
            (layout.kind, layout.fields, flat.ndim) for layout, flat in zip(self._plain.takes, flats, strict=True)
        ]
        setting = (edition(), torch.__version__, torch.get_default_dtype(), torch.get_num_threads() > 1)
        key = f"{setting} {self.fn.__module__}.{self.fn.__qualname__} {shapes} {chains}"
        if edition() and (recalled := self._recalled(key)):
            return recalled
        with torch.random.fork_rng([]):  # a seed must give the same draws, whatever the cache holds
            program = super()._choose(flats, chains)
        self.forget_noise()
        if edition() and isinstance(program, Compiled):
            self._keep(key, program.ir_module)
        return program

    def _keep(self, key: str, ir_module: IRModule) -> None:
        if not ir_module.left_to_torch:
            fields = {
                name: (shape, dtype == torch.bool) for name, (_, shape, dtype) in self._plain.gives.fields.items()
            }
            disk.write(key, json.dumps([ir_module.as_json(), fields, self.supply and self.supply.counts]).encode())

    def _recalled(self, key: str) -> Program | None:
        kept = disk.read(key)
        if kept is None:
            return None
        ir_module, fields, counts = json.loads(kept)
        try:
            compiled = Compiled(IRModule.from_json(ir_module))
        except (RuntimeError, OSError):
            return None
        blanks = {
            name: torch.empty(shape, dtype=torch.bool if is_flag else torch.float64)
            for name, (shape, is_flag) in fields.items()
        }
        kind = get_type_hints(self.fn)["return"]
        self._plain.gives = Layout.of(blanks["value"] if kind is Tensor else kind(**blanks))
        self.supply = counts and Supply(counts)
        return self._use(compiled)


@cache
def edition() -> str:
    """Which source this is. Empty if it has changed on the disk since this process read it."""
    folder = Path(__file__).parents[2]
    try:
        changed = max(max(each.st_mtime, each.st_ctime) for each in map(Path.stat, folder.rglob("*.py")))
    except (OSError, ValueError):  # an editor's lock is a link to nowhere, and a bundled install has no source
        return ""
    return f"{folder} {changed}" if changed < _IMPORTED else ""

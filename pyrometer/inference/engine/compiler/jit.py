"""LLVM text to machine code in this process, through a disk cache. No C++ compiler is involved.

Data reaches the code through pointers, so a cached file holds a model's shapes and none of its data.
"""

import contextlib
import os
import tempfile
from functools import lru_cache
from hashlib import sha256
from pathlib import Path

import llvmlite.binding as llvm
from platformdirs import user_cache_path

_MOST_FILES = 2000  # most are under 20 kB


def cache_folder() -> Path:
    return Path(os.environ.get("PYROMETER_CACHE") or user_cache_path("pyrometer"))


@lru_cache(maxsize=64)
def load(text: str) -> llvm.ExecutionEngine:
    """An engine that holds the compiled functions. They live as long as it does."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    cpu, features = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    machine = llvm.Target.from_default_triple().create_target_machine(cpu, features, opt=2, jit=True)
    key = sha256(f"{llvm.llvm_version_info} {machine.triple} {cpu} {features} {text}".encode()).hexdigest()
    path = cache_folder() / f"{key}.o"
    code = _read(path) or _write(path, _compile(text, machine))
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine


def _compile(text: str, machine: llvm.TargetMachine) -> bytes:
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return machine.emit_object(module)


def _read(path: Path) -> bytes | None:
    """The cached code, unless it is missing or damaged: LLVM would crash on a damaged file."""
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if sha256(stored[32:]).digest() == stored[:32]:
            return stored[32:]
    return None


def _write(path: Path, code: bytes) -> bytes:
    with contextlib.suppress(OSError):  # a cache that cannot be written costs time, and nothing else
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(sha256(code).digest() + code)
        os.replace(file.name, path)
        files = list(path.parent.glob("?" * len(path.stem) + ".o"))
        if len(files) > _MOST_FILES:
            for old in sorted(files, key=os.path.getmtime)[: _MOST_FILES // 2]:
                old.unlink()
    return code

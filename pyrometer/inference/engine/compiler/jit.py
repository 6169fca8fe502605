"""LLVM text to machine code in this process, through a disk cache. No C++ compiler is involved.

Data reaches the code through pointers, so a cached file holds a model's shapes and none of its data.
"""

from functools import cache, lru_cache

import llvmlite.binding as llvm

from pyrometer.inference.engine.compiler import disk


@cache
def _host() -> tuple[str, str]:
    """This CPU's name and features."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


def holds_eight() -> bool:
    """Whether one of this CPU's registers holds eight float64s."""
    return "+avx512f" in _host()[1].split(",")


@lru_cache(maxsize=64)
def load(text: str) -> llvm.ExecutionEngine:
    """An engine that holds the compiled functions. They live as long as it does."""
    llvm.check_jit_execution()  # an OSError, where a call into the code would be a segmentation fault
    cpu, features = _host()
    machine = llvm.Target.from_default_triple().create_target_machine(cpu, features, opt=2, jit=True)
    key = f"{llvm.llvm_version_info} {machine.triple} {cpu} {features} {text}"
    code = disk.read(key) or disk.write(key, _compile(text, machine))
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

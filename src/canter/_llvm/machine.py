"""Compiles functions for a processor, caches the machine code on disk, and loads it."""

import contextlib
import functools
import hashlib
import os
import threading
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from canter._llvm.builder import Function
from canter._storage.atomic import atomic_write

_ONE_AT_A_TIME = threading.RLock()


class Target(NamedTuple):
    """A processor in LLVM's words, and the vector registers that code for it may use."""

    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int


class Library(NamedTuple):
    addresses: list[int]  # of the functions, in the order in which they were given
    engine: object  # the code lasts as long as this does


@functools.cache
def _llvm() -> ModuleType:
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm


@functools.cache
def host() -> Target:
    llvm = _llvm()
    triple, features = llvm.get_process_triple(), llvm.get_host_cpu_features()
    if features.get("avx512f"):
        vectors = 64, 32
    elif triple.startswith("x86"):
        vectors = 32 if features.get("avx") else 16, 16
    else:
        vectors = 16, 32
    return Target(triple, llvm.get_host_cpu_name(), features.flatten(), *vectors)


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("CANTER_CACHE_DIR") or Path(home) / "canter")


def source_of(functions: Sequence[Function]) -> tuple[str, list[str]]:
    """One module, in which equal functions are one, and the name of each function in it."""
    unique: dict[str, tuple[str, Function]] = {}
    names = [unique.setdefault(f.text(""), (f"f{len(unique)}", f))[0] for f in functions]
    declarations = sorted({line for f in functions for line in f.declarations})
    return "\n".join([*declarations, *(f.text(name) for name, f in unique.values())]), names


def target_machine(target: Target) -> Any:
    llvm = _llvm()
    kind = llvm.Target.from_triple(target.triple)
    return kind.create_target_machine(target.cpu, target.features, opt=2, jit=True)


def optimized(source: str, machine: Any) -> object:
    """The code is written as it should run, so it needs only its variables put in registers."""
    llvm = _llvm()
    module = llvm.parse_assembly(source, llvm.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_dead_code_elimination_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module


def compile_source(source: str, target: Target) -> bytes:
    """An object file."""
    machine = target_machine(target)
    return bytes(machine.emit_object(optimized(source, machine)))


def load(functions: Sequence[Function], target: Target | None = None) -> Library:
    llvm, target = _llvm(), target or host()
    source, names = source_of(functions)
    with _ONE_AT_A_TIME:
        code = _cached(source, target)
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine(target))
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        addresses = {name: engine.get_function_address(name) for name in set(names)}
    return Library([addresses[name] for name in names], engine)


def _cached(source: str, target: Target) -> bytes:
    """A file holds the code's checksum and then the code. A damaged one is built again."""
    # A home folder may be shared among machines, so the processor is part of the name.
    key = repr((source, target, _llvm().llvm_version_info)).encode()
    path = cache_folder() / f"{hashlib.sha256(key).hexdigest()[:40]}.o"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:32] == hashlib.sha256(stored[32:]).digest():
            return stored[32:]
    code = compile_source(source, target)
    with contextlib.suppress(OSError):  # a cache that cannot be written costs only time
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            file.write(hashlib.sha256(code).digest() + code)
    return code

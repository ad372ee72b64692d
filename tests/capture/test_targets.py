"""Code for processors and devices other than this one."""

import re
import shutil
import subprocess

import pytest
import torch
from torch import nn

from canter._capture import inductor, require
from canter._capture.adam import TracedAdam
from canter._capture.cpu import driver
from canter._capture.cpu.executable import compile_trace
from canter._capture.trace import results_of, trace
from canter._llvm import Target, machine

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
TARGETS = {
    "AVX-512": (Target(X86, "skylake-avx512", "", 64, 32), r"vfmadd231ps\s.*%zmm"),
    "AVX2": (Target(X86, "haswell", "", 32, 16), r"vfmadd231ps\s.*%ymm"),
    "SSE2": (Target(X86, "x86-64", "", 16, 16), r"mulps\s.*%xmm"),
    "NEON": (Target(ARM, "generic", "+neon", 16, 32), r"fmla\s+v\d+\.4s"),
}
EMULATOR = shutil.which("qemu-aarch64-static") or shutil.which("qemu-aarch64")
LINKER = shutil.which("aarch64-linux-gnu-gcc")
MAIN = """
#include <stdio.h>
typedef long Kernel(long*, long*, long, long);
Kernel {names};
static char memory[{size}] __attribute__((aligned(64)));
int main() {{
  long bases[] = {{(long)memory}};
  fread(memory, 1, sizeof memory, stdin);
  {calls}
  fwrite(memory, 1, sizeof memory, stdout);
}}
"""


def update():
    """Products of each layout, activations, a softmax, indexing, sums and Adam."""
    net = nn.Sequential(nn.Linear(5, 70), nn.Tanh(), nn.Linear(70, 64), nn.ELU(), nn.Linear(64, 3))
    adam = TracedAdam(torch.optim.Adam(net.parameters(), eps=1e-5))
    adam.prepare()
    x, action = torch.randn(50, 5), torch.randint(3, (50, 1))

    def step():
        logits = net(x).log_softmax(-1)
        require(logits.isfinite(), ValueError("odd logits"))
        loss, weights = -logits.gather(1, action).mean(), list(net.parameters())
        gradients = dict(zip(weights, torch.autograd.grad(loss, weights), strict=True))
        with torch.no_grad():
            adam.step(gradients, loss.isfinite())
        return {"loss": loss, "best": logits.argmax(-1)}

    return trace(step, [])


def source_for(found, target):
    compiled = compile_trace(found, target)
    functions = [task.function for task in compiled.tasks] + driver.functions(target)
    return compiled, *machine.source_of(functions)


@pytest.mark.parametrize("name", TARGETS)
def test_an_update_compiles_to_each_processors_vectors(name):
    target, instruction = TARGETS[name]
    built = machine.target_machine(target)
    module = machine.optimized(source_for(update()[0], target)[1], built)
    assert re.search(instruction, built.emit_assembly(module))


@pytest.mark.skipif(not (EMULATOR and LINKER), reason="needs qemu-user and a cross-compiler")
def test_an_update_for_neon_gives_what_torch_gives_under_an_emulator(tmp_path):
    (found, eager), target = update(), TARGETS["NEON"][0]
    compiled, source, names = source_for(found, target)
    starts = [0, *torch.tensor([-(-size // 64) * 64 for size in compiled.sizes]).cumsum(0).tolist()]
    memory = torch.zeros(starts[-1], dtype=torch.uint8)

    def within(view):
        flat = memory[starts[view.buffer] : starts[view.buffer + 1]].view(view.dtype)
        return flat.as_strided(view.shape, view.strides, flat.storage_offset() + view.offset)

    for view, tensor in (*found.captured, *found.constants):
        within(view).copy_(tensor.detach())
    calls = []
    for name, task in zip(names, compiled.tasks, strict=False):
        operands = ", ".join(f"0, {starts[buffer] + byte}" for buffer, byte in task.operands)
        calls.append(f"if ({name}(bases, (long[]){{{operands}}}, 0, {task.parts})) return 1;")
    main = MAIN.format(names=", ".join(set(names)), size=len(memory), calls="\n".join(calls))
    (tmp_path / "main.c").write_text(main)
    (tmp_path / "update.o").write_bytes(machine.compile_source(source, target))
    subprocess.run([LINKER, "-static", "main.c", "update.o", "-lm"], cwd=tmp_path, check=True)
    given = {"input": memory.numpy().tobytes(), "capture_output": True, "check": True}
    done = subprocess.run([EMULATOR, tmp_path / "a.out"], **given)
    memory.copy_(torch.frombuffer(bytearray(done.stdout), dtype=torch.uint8))
    results = {key: within(found.outputs.get(key, key)) for key in eager}
    torch.testing.assert_close(results, eager)


def test_the_route_of_other_devices_gives_what_torch_gives(monkeypatch):
    """On the CPU, and through all of `torch.compile` but Inductor's kernels, which need g++."""
    compile = torch.compile

    def without_kernels(module, *, options, **settings):
        with torch._inductor.config.patch(options):  # which refuses a name that it does not know
            return compile(module, backend="aot_eager", **settings)

    monkeypatch.setattr(torch, "compile", without_kernels)
    found, eager = update()
    backend = inductor.Compiled(found, [])
    outputs = dict(zip(found.outputs, backend([]), strict=True))
    torch.testing.assert_close(results_of(found, [], outputs), eager)
    found.captured[0][1].detach().fill_(torch.nan)
    with pytest.raises(ValueError, match="odd logits"):
        backend([])

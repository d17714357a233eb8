"""Compiles Triton kernels for real GPUs without one.

`compile_launches(function)` runs a test module's function in a process without the interpreter.
There every kernel launch compiles, with the arguments that its real launcher gave it.
"""

import inspect
import json
import os
import re
import runpy
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

ARCHITECTURES = (80, 90, 100)


class Binary(NamedTuple):
    name: str
    architecture: int
    registers: int
    stack: int  # bytes, which is where registers spill to
    accesses: dict[str, int]  # global loads and stores by their bits, such as "LDG.128"


def describe(name, architecture, cubin):
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name]
        tools = {"PATH": str(Path(triton.knobs.nvidia.nvdisasm.path).parent)}
        text = subprocess.check_output(command, text=True, env=tools)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", text).groups())
    found = re.findall(r"\b(LDG|STG)\.E(?:\.[US]?(\d+))?", text)
    accesses = Counter(f"{kind}.{bits or 32}" for kind, bits in found)
    return Binary(name, architecture, registers, stack, accesses)


def compile_launches(function):
    """What each launch compiled to, for each architecture."""
    env = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.triton_aot", inspect.getfile(function)]
    done = subprocess.run(
        [*command, function.__name__],
        env=env,
        cwd=Path(__file__).parent.parent,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return [Binary(*item) for item in json.loads(done.stdout.splitlines()[-1])]


def main(path, name):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend
    from triton.runtime.jit import JITFunction, create_function_from_signature

    compiled = []

    def run(kernel, *args, grid, warmup, **kwargs):
        for architecture in ARCHITECTURES:
            target = GPUTarget("cuda", architecture, 32)
            backend = make_backend(target)
            # The steps of JITFunction.run, so that arguments specialise as on a GPU.
            bind = create_function_from_signature(kernel.signature, kernel.params, backend)
            options, *source = kernel._pack_args(backend, kwargs, *bind(*args, **kwargs))
            binary = triton.compile(ASTSource(kernel, *source), target, options.__dict__)
            label = f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.fn.__name__}"
            compiled.append(describe(label, architecture, binary.asm["cubin"]))

    JITFunction.run = run
    runpy.run_path(path)[name]()
    print(json.dumps(compiled))


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Compiles Triton kernels for real GPUs without one.

`compile_launches(function)` runs a test module's function in a process without the interpreter.
There every kernel launch compiles, with the arguments that its real launcher gave it.
"""

import inspect
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

ARCHITECTURES = (80, 90)


def compile_launches(function):
    """The set of (kernel name, architecture) that gave a cubin."""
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
    return {tuple(item) for item in json.loads(done.stdout.splitlines()[-1])}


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
            assert binary.asm["cubin"]
            compiled.append((kernel.fn.__name__, architecture))

    JITFunction.run = run
    runpy.run_path(path)[name]()
    print(json.dumps(compiled))


if __name__ == "__main__":
    main(*sys.argv[1:])

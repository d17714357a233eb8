"""Whether Triton can launch kernels here. It compiles its launchers from C when first used."""

import functools
import importlib.util
import os
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path

TRITON_INSTALLED = importlib.util.find_spec("triton") is not None


@functools.cache
def why_no_triton() -> str:
    """What Triton lacks, or nothing. Launching a kernel would not tell: it may be in the cache."""
    if not TRITON_INSTALLED:
        return "Triton is not installed"
    # Triton's own choices, in triton/runtime/build.py.
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    headers = sysconfig.get_path("include", "posix_prefix")
    if not compiler:
        return "Triton needs a C compiler: install gcc or clang, or set CC"
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "probe.c")
        source.write_text("#include <Python.h>\n")
        command = [compiler, str(source), "-shared", f"-I{headers}", "-o", f"{folder}/probe.so"]
        try:
            if subprocess.run(command, capture_output=True).returncode == 0:
                return ""
        except OSError as error:
            return f"Triton needs a C compiler, but {compiler} cannot be run: {error.strerror}"
    if not Path(headers, "Python.h").exists():
        return f"Triton needs Python.h in {headers}: install Python's headers, such as python3-dev"
    return f"Triton needs a C compiler, but {compiler} cannot build a Python extension"

"""Builds the extensions through ninja. Metadata is in pyproject.toml."""

import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import ninja
import pybind11
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent.resolve()
CSRC = ROOT / "csrc"
CPU, CUDA = "advfast._C", "advfast._cuda"

# Lowest level first: where objects share an inline function, the linker keeps the first copy,
# so no level ever calls into code that needs a higher one.
LEVELS = {"portable": ""}
if platform.machine() == "x86_64":
    LEVELS["avx2"] = "-mavx2 -mfma -mbmi -mbmi2 -mpopcnt"
    LEVELS["avx512"] = (
        f"{LEVELS['avx2']} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vpopcntdq"
        " -mavx512vbmi2 -mprefer-vector-width=512"
    )
TOP_LEVEL = os.environ.get("ADVFAST_BUILD_SIMD", "").lower() or list(LEVELS)[-1]
if TOP_LEVEL not in LEVELS:
    sys.exit(f"ADVFAST_BUILD_SIMD must be one of {', '.join(LEVELS)}, not {TOP_LEVEL!r}")

CXX = os.environ.get("CXX", "c++")
INCLUDES = shlex.join(
    f"-I{folder}" for folder in (CSRC, pybind11.get_include(), sysconfig.get_path("include"))
)
COMPILE = (
    f"{CXX} -std=c++20 -O3 -fPIC -fvisibility=hidden -fno-math-errno -fno-trapping-math"
    f" -fopenmp-simd -pthread -Wall -Wextra {INCLUDES} {os.environ.get('CXXFLAGS', '')}"
)
LINK = f"{CXX} -shared -pthread $in -o $out {os.environ.get('LDFLAGS', '')} " + (
    "-undefined dynamic_lookup" if sys.platform == "darwin" else "-l:libgomp.so.1 -ldl"
)

NVCC = os.environ.get("NVCC", "nvcc")
# Machine code for Ampere and Hopper, and PTX that the driver compiles for any other from Turing on.
CUDA_TARGETS = (
    "-gencode=arch=compute_75,code=compute_75"
    " -gencode=arch=compute_80,code=sm_80 -gencode=arch=compute_90,code=sm_90"
)

# An object file's name, its source and the command that compiles it.
Unit = tuple[str, Path, str]


def build_folder(name: str) -> Path:
    """A fixed one, since pip's temporary folder would make every build a full one."""
    folder = ROOT / "build" / f"{name}.{sys.implementation.cache_tag}"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def generate(name: str, text: str) -> Path:
    """A source of the CPU module. It is left alone if unchanged, so that ninja skips it."""
    path = build_folder(CPU) / name
    if not path.exists() or path.read_text("utf-8") != text:
        path.write_text(text, "utf-8")
    return path


def units(pattern: str, command: str, suffix: str = "") -> list[Unit]:
    paths = sorted(CSRC.glob(pattern))
    return [(f"{path.relative_to(CSRC)}{suffix}.o", path, command) for path in paths]


def cpu_units() -> list[Unit]:
    """Bindings are compiled once, and kernels once per SIMD level."""
    # As one unit, since most of a binding's time goes to pybind11's own code.
    includes = "".join(f'#include "bind/{path.name}"\n' for path in sorted(CSRC.glob("bind/*.cpp")))
    bindings = generate("bindings.cpp", includes)
    found = [("bindings.o", bindings, f"{COMPILE} -I. -DADVFAST_TOP_LEVEL={TOP_LEVEL}")]
    found += units("*.cpp", COMPILE)
    for level, flags in LEVELS.items():
        command = f"{COMPILE} {flags} -DADVFAST_LEVEL={level}"
        for part in ("ops", "hamming") if level == "portable" else ("ops", "hamming", "layers"):
            found += units(f"{part}/*.cpp", command, f".{level}")
        if level == TOP_LEVEL:
            break
    return found


def ninja_command(name: str, units: list[Unit], link: str) -> list[str | Path]:
    """The command that makes `module.so` in the module's build folder."""
    with (build_folder(name) / "build.ninja").open("w") as file:
        writer = ninja.Writer(file, width=10_000)
        recipe = "$run -MD -MF $out.d -c $in -o $out"
        writer.rule("compile", recipe, description="$out", depfile="$out.d", deps="gcc")
        writer.rule("link", link, description="$out")
        for output, source, command in units:
            writer.build(output, "compile", str(source), variables={"run": command})
        writer.build("module.so", "link", [output for output, _, _ in units])
    jobs = [f"-j{os.environ['MAX_JOBS']}"] if os.environ.get("MAX_JOBS") else []
    return [Path(ninja.BIN_DIR) / "ninja", "-C", build_folder(name), *jobs]


def build_cuda() -> str:
    """Build the optional CUDA module, or else return why it is left out."""
    if not NVCC:
        return "the build had NVCC set to nothing"
    if not (nvcc := shutil.which(NVCC)):
        return f"the build found no {NVCC}"
    start = f"{shlex.quote(nvcc)} {CUDA_TARGETS}"
    flags = f"-std=c++17 -O3 {INCLUDES} -Xcompiler=-fPIC,-fvisibility=hidden"
    sources = units("hamming/*.cu", f"{start} {flags}")
    command = ninja_command(CUDA, sources, f"{start} -shared $in -o $out")
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode == 0:
        return ""
    print(done.stdout, done.stderr, file=sys.stderr)
    cause = re.search(r"(?:nvcc fatal\s*|error)\s*:\s*(.+)", done.stdout)
    return f"{nvcc} failed: {cause[1] if cause else 'see the output of pip install -v'}"


def build_cpu(why_no_cuda: str) -> None:
    literal = json.dumps(why_no_cuda, ensure_ascii=False)
    generate("build_notes.h", f"constexpr const char* kWhyNoCuda = {literal};\n")
    subprocess.run(ninja_command(CPU, cpu_units(), LINK), check=True)


class NinjaBuild(build_ext):
    def run(self) -> None:
        if why_no_cuda := build_cuda():
            print(f"advfast leaves its CUDA module out: {why_no_cuda}", file=sys.stderr)
            self.extensions = [module for module in self.extensions if module.name != CUDA]
            Path(self.get_ext_fullpath(CUDA)).unlink(missing_ok=True)  # an earlier build's
        build_cpu(why_no_cuda)
        super().run()

    def build_extension(self, ext: Extension) -> None:
        destination = Path(self.get_ext_fullpath(ext.name))
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(build_folder(ext.name) / "module.so", destination)


if __name__ == "__main__":
    setup(
        packages=[*find_packages(include=["advfast", "advfast.*"]), "advfast.kernels"],
        ext_modules=[Extension(name, sources=[]) for name in (CPU, CUDA)],
        cmdclass={"build_ext": NinjaBuild},
    )

"""Builds the extension through ninja. Metadata is in pyproject.toml."""

import os
import platform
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

# Lowest level first: where objects share an inline function, the linker keeps the first copy,
# so no level ever calls into code that needs a higher one.
LEVELS = {"portable": ""}
if platform.machine() == "x86_64":
    LEVELS["avx2"] = "-mavx2 -mfma -mbmi -mbmi2 -mpopcnt"
    LEVELS["avx512"] = (
        f"{LEVELS['avx2']} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vpopcntdq"
        " -mavx512vbmi2 -mprefer-vector-width=512"
    )

MACOS = sys.platform == "darwin"
CXX = os.environ.get("CXX", "c++")
OPENMP = "" if MACOS else "-fopenmp"  # Apple's compiler has none; the kernels then run serially
INCLUDES = shlex.join(
    f"-I{folder}" for folder in (CSRC, pybind11.get_include(), sysconfig.get_path("include"))
)
COMPILE = (
    f"{CXX} -std=c++20 -O3 -fPIC -fvisibility=hidden -fno-math-errno -fno-trapping-math"
    f" -Wall -Wextra {OPENMP} {INCLUDES} {os.environ.get('CXXFLAGS', '')}"
)
LINK = (
    f"{CXX} -shared {OPENMP} {'-undefined dynamic_lookup' if MACOS else ''}"
    f" {os.environ.get('LDFLAGS', '')}"
)

# The CUDA module is built where nvcc is found. NVCC names another, and NVCC= leaves it out.
NVCC = shutil.which(os.environ.get("NVCC", "nvcc"))
# Machine code for Ampere and Hopper, and PTX that the driver compiles for any other from Turing on.
CUDA_TARGETS = (
    "-gencode=arch=compute_75,code=compute_75"
    " -gencode=arch=compute_80,code=sm_80 -gencode=arch=compute_90,code=sm_90"
)
CUDA_COMPILE = (
    f"{shlex.quote(NVCC or '')} -std=c++17 -O3 {CUDA_TARGETS} {INCLUDES}"
    " -Xcompiler=-fPIC,-fvisibility=hidden"
)

# An object file's name, its source and the command that compiles it.
Unit = tuple[str, Path, str]


def cpu_units() -> list[Unit]:
    """Bindings are compiled once, and kernels once per SIMD level."""
    units = [(f"bind_{path.stem}.o", path, COMPILE) for path in sorted(CSRC.glob("bind/*.cpp"))]
    for level, flags in LEVELS.items():
        units += [
            (f"{path.stem}.{level}.o", path, f"{COMPILE} {flags} -DADVFAST_LEVEL={level}")
            for path in sorted(CSRC.glob("*.cpp"))
        ]
    return units


def build_module(name: str, units: list[Unit], link: str) -> Path:
    # A fixed folder, since pip's temporary one would make every build a full one.
    folder = ROOT / "build" / f"{name}.{sys.implementation.cache_tag}"
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "build.ninja").open("w") as file:
        writer = ninja.Writer(file, width=10_000)
        recipe = "$run -MD -MF $out.d -c $in -o $out"
        writer.rule("compile", recipe, description="$out", depfile="$out.d", deps="gcc")
        writer.rule("link", f"{link} $in -o $out", description="$out")
        for output, source, command in units:
            writer.build(output, "compile", str(source), variables={"run": command})
        writer.build("module.so", "link", [output for output, _, _ in units])
    subprocess.run([Path(ninja.BIN_DIR) / "ninja", "-C", folder], check=True)
    return folder / "module.so"


MODULES = {"advfast._C": (cpu_units(), LINK)}
if NVCC:
    units = [(f"{path.stem}.o", path, CUDA_COMPILE) for path in sorted(CSRC.glob("*.cu"))]
    MODULES["advfast._cuda"] = (units, f"{shlex.quote(NVCC)} {CUDA_TARGETS} -shared")


class NinjaBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        destination = Path(self.get_ext_fullpath(ext.name))
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(build_module(ext.name, *MODULES[ext.name]), destination)


setup(
    packages=[*find_packages(include=["advfast", "advfast.*"]), "advfast.kernels"],
    ext_modules=[Extension(name, sources=[]) for name in MODULES],
    cmdclass={"build_ext": NinjaBuild},
)

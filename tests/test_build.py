"""A missing or unfit tool costs speed, not the install or the run, and `doctor` names it."""

import os
import runpy
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from advfast import triton_probe
from advfast.ops import backend_for

ROOT = Path(__file__).parents[1]


def program(path, script):
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return str(path)


@pytest.mark.parametrize(
    ("said", "cause"),
    [
        ("nvcc fatal   : Unsupported gpu architecture 'compute_90'", "Unsupported gpu arch"),
        ("host_config.h:143:2: error: #error -- unsupported GNU version!", "unsupported GNU"),
        ("Segmentation fault", "pip install -v"),
    ],
)
def test_an_nvcc_that_fails_gives_its_cause(tmp_path, monkeypatch, said, cause):
    shutil.copy(ROOT / "setup.py", tmp_path)
    (tmp_path / "csrc").symlink_to(ROOT / "csrc")
    monkeypatch.setenv("NVCC", program(tmp_path / "nvcc", f'echo "{said}" >&2; exit 1'))
    assert cause in runpy.run_path(tmp_path / "setup.py")["build_cuda"]()


def test_the_install_goes_on_without_the_cuda_module(tmp_path):
    """On a tiny extension, which only holds the note that `doctor` prints."""
    for folder in ("advfast", "kernels", "csrc/bind", "csrc/hamming"):
        (tmp_path / folder).mkdir(parents=True)
    for file in ("setup.py", "pyproject.toml", "README.md", "csrc/hamming/cuda.cu"):
        shutil.copy(ROOT / file, tmp_path / file)
    (tmp_path / "csrc/bind/module.cpp").write_text(
        '#include "build_notes.h"\n[[gnu::used]] const char* note() { return kWhyNoCuda; }\n'
    )
    suffix = sysconfig.get_config_var("EXT_SUFFIX")
    (tmp_path / f"advfast/_cuda{suffix}").touch()
    nvcc = program(tmp_path / "nvcc", """echo 'nvcc fatal : too "old"'; exit 1""")
    command = [sys.executable, "-I", "setup.py", "-q", "build_ext", "--inplace"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"NVCC": nvcc}, check=True)
    (built,) = (tmp_path / "advfast").iterdir()
    assert built.name == f"_C{suffix}"
    assert f'{nvcc} failed: too "old"'.encode() in built.read_bytes()


@pytest.fixture
def probe():
    pytest.importorskip("triton")
    triton_probe.why_no_triton.cache_clear()
    yield triton_probe.why_no_triton
    triton_probe.why_no_triton.cache_clear()


def backend_on_cuda():
    with FakeTensorMode():
        return backend_for(torch.empty(1, device="cuda"))


def test_triton_is_probed_once(probe, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", program(tmp_path / "cc", f'echo >> {tmp_path}/calls; exec cc "$@"'))
    assert (backend_on_cuda(), backend_on_cuda(), probe()) == ("triton", "triton", "")
    assert (tmp_path / "calls").read_text() == "\n"


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("none", "install gcc"), ("absent", "be run"), ("broken", "cannot build"), ("h", "Python.h")],
)
def test_without_its_tools_triton_is_left_alone(probe, tmp_path, monkeypatch, fault, cause):
    from advfast.retrieval.device import HOST, cuda_backend

    monkeypatch.delenv("CC", raising=False)
    if fault == "none":
        monkeypatch.setenv("PATH", str(tmp_path))
    elif fault == "h":
        monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
    else:
        monkeypatch.setenv("CC", "false" if fault == "broken" else str(tmp_path / "cc"))
    assert cause in probe()
    assert backend_on_cuda() == "reference"
    assert cuda_backend.__wrapped__(torch.device("cuda", 0)) is HOST


def test_make_installs_again_when_the_extras_change(tmp_path):
    shutil.copy(ROOT / "Makefile", tmp_path)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    program(tmp_path / "pip", 'echo "$@"')

    def installs(extras):
        command = ["make", "-s", ".venv/installed", "PYTHON=true", "BIN=.", f"EXTRAS={extras}"]
        return f".[{extras}]" in subprocess.check_output(command, cwd=tmp_path, text=True)

    extras = ("dev", "dev", "dev,dali", "dev,dali", "dev")
    assert [installs(names) for names in extras] == [True, False, True, False, True]

import errno
import io
import os
import sys

import numpy as np
import pytest
import torch

from advfast.cli import main


@pytest.mark.parametrize("allocate", [np.empty, torch.empty])
def test_too_little_memory_is_one_line(cli, monkeypatch, allocate):
    monkeypatch.setattr("advfast.transfer.generate", lambda *_, **__: allocate(2**58))
    with pytest.raises(SystemExit, match=r"^error: out of memory: .*--batch-size"):
        cli("generate run --data data --out out")


def test_a_fault_in_the_code_keeps_its_traceback(cli, monkeypatch):
    monkeypatch.setattr("advfast.transfer.generate", lambda *_, **__: {}["key"])
    with pytest.raises(KeyError):
        cli("generate run --data data --out out")


def test_a_missing_file_is_named_plainly(cli):
    with pytest.raises(SystemExit, match=r"^error: absent\.mat: No such file or directory$"):
        cli("retrieval map absent.mat")


def test_a_terminal_without_unicode(monkeypatch):
    monkeypatch.setattr("advfast.transfer.generate", lambda *_, **__: [])
    monkeypatch.setattr(sys, "argv", ["advfast", "generate", "run", "--data", "d", "--out", "é"])
    monkeypatch.setattr(sys, "stdout", out := io.TextIOWrapper(io.BytesIO(), "ascii"))
    with pytest.raises(SystemExit, match="0"):
        main()
    out.flush()
    assert out.buffer.getvalue().endswith(b"\\xe9\n")


def test_a_failed_report_keeps_the_earlier_page(cli, tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "attack").mkdir()
    (tmp_path / "attack/results.json").write_text('{"format_version":1,"model":"m","tasks":[]}')
    cli("report attack")
    earlier = (tmp_path / "report.html").read_bytes() + b"<!-- earlier -->"
    (tmp_path / "report.html").write_bytes(earlier)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(SystemExit, match=r"^error: cannot write report\.html: No space"):
        cli("report attack")
    assert (tmp_path / "report.html").read_bytes() == earlier

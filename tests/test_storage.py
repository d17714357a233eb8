import errno
import hashlib
import os

import pytest

from advfast.errors import InputError
from advfast.storage import digest, write_whole


def test_a_failed_write_keeps_the_earlier_file_and_names_it(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_whole(path := tmp_path / "new" / "page.html", b"first")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"cannot write .*page\.html: No space"):
        write_whole(path, b"second")
    assert {file.name: file.read_bytes() for file in path.parent.iterdir()} == {path.name: b"first"}


def test_replacing_keeps_a_link_and_the_permissions(tmp_path):
    (real := tmp_path / "real").touch(0o600)
    (link := tmp_path / "link").symlink_to(real)
    write_whole(link, b"new")
    assert (link.is_symlink(), real.read_bytes(), real.stat().st_mode & 0o777) == (1, b"new", 0o600)


def test_without_replace_a_file_or_a_dangling_link_stays(tmp_path):
    (tmp_path / "file").write_bytes(b"mine")
    (tmp_path / "link").symlink_to(tmp_path / "nowhere")
    for name in ("file", "link"):
        with pytest.raises(InputError, match="exists already"):
            write_whole(tmp_path / name, b"new", replace=False)
    assert sorted(os.listdir(tmp_path)) == ["file", "link"]
    assert (tmp_path / "file").read_bytes() == b"mine"


def test_digests_are_those_of_format_1(tmp_path):
    (tmp_path / "file").write_bytes(b'{"a": 2, "b": [1]}')
    wanted = hashlib.sha256(b'{"a": 2, "b": [1]}').hexdigest()[:16]
    assert digest(tmp_path / "file") == digest({"b": [1], "a": 2}) == wanted

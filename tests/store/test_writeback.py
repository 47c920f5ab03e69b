"""What reaches the disk, and when."""

import ctypes
import errno
import os
from pathlib import Path

import pytest

from orchestrator.store import writeback
from orchestrator.store.uploads import Uploads


def test_a_writer_stays_a_few_windows_ahead_of_the_disk(tmp_path, monkeypatch):
    written, write_window = [], writeback._write_window
    monkeypatch.setattr(writeback, "WINDOW", 1 << 16)
    monkeypatch.setattr(writeback, "_write_window", lambda file, at: (write_window(file, at), written.append(at)))
    with (tmp_path / "file").open("wb") as file, writeback.PacedWriter(file) as writer:
        for count in range(1, 101):
            writer.write(bytes(writeback.WINDOW))
            assert count - len(written) <= writeback.MAX_WINDOWS
    assert written == [number * writeback.WINDOW for number in range(len(written))]


def test_a_window_that_fails_is_not_forgotten(tmp_path, monkeypatch):
    def fail(*_):
        ctypes.set_errno(errno.EIO)
        return -1

    monkeypatch.setattr(writeback, "WINDOW", 16)
    monkeypatch.setattr(writeback, "_sync_file_range", lambda: fail)
    with (
        (tmp_path / "file").open("wb") as file,
        pytest.raises(OSError, match="Input/output"),
        writeback.PacedWriter(file) as writer,
    ):
        writer.write(bytes(16 * (writeback.MAX_WINDOWS + 1)))


def content(path):
    return sorted(entry.name for entry in path.iterdir()) if path.is_dir() else path.read_bytes()


def test_each_step_of_an_upload_is_synced_with_its_folder(tmp_path, monkeypatch):
    synced = {}

    def note(descriptor):
        synced[os.fstat(descriptor).st_ino] = content(Path(f"/proc/self/fd/{descriptor}"))

    def assert_synced():
        for path in (tmp_path, *tmp_path.rglob("[!.]*")):
            assert synced.get(path.stat().st_ino, []) == content(path)

    monkeypatch.setattr(os, "fsync", note)
    uploads = Uploads(tmp_path)
    upload = uploads.begin()
    assert_synced()
    with uploads.receive(upload, "model.safetensors", 3, 100) as file:
        file.write(b"abc")
        checksum = file.keep()
    assert_synced()
    uploads.finish(upload, {"model.safetensors": checksum}, 100)
    assert_synced()

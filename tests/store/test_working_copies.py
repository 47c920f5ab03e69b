"""A working copy spares a reader the chain of deltas, and nothing depends on it."""

import errno
import os
import shutil
from types import SimpleNamespace

import pytest

from orchestrator.checkpoints.delta import read_changes
from orchestrator.checkpoints.derived import BASE_FIELD
from orchestrator.checkpoints.tensors import PIECE
from orchestrator.errors import InvalidCheckpoint, UpdateRefused
from orchestrator.export.folder import write_folder
from orchestrator.export.source import StoreSource
from orchestrator.protocol.catalog import ExportRequest
from orchestrator.protocol.policies import DEFAULT, Policy
from orchestrator.protocol.state import FleetState
from orchestrator.store import ingest, reading, working
from orchestrator.store.reading import file_paths
from orchestrator.store.upkeep import MIN_DELTAS
from orchestrator.store.working import Stamp, open_copy
from tests.deltas import save_slime_delta, stepped
from tests.store.runs import Run


def advance(run, steps=1):
    for _ in range(steps):
        run.step(stepped(run.tensors, len(run.store.folders())))


def keep_up(run, *others):
    run.store.upkeep.follow([run.served, *others]).join()


def chain(run, version=None):
    return file_paths(run.store.root / "versions", version or run.served)


def deltas_to_apply(run, version=None):
    with open_copy(run.store.root / "versions", chain(run, version)) as copy:
        return len(chain(run, version)) - (copy[1] if copy else 1)


def copies(run):
    return list(run.store.root.glob("working/*/weights"))


def flip_last_bit(path):
    with path.open("r+b") as file:
        file.seek(-2, os.SEEK_END)
        (byte,) = file.read(1)
        file.seek(-2, os.SEEK_END)
        file.write(bytes([byte ^ 1]))


@pytest.fixture
def run(tmp_path):
    run = Run(tmp_path)
    advance(run, MIN_DELTAS)
    keep_up(run)
    return run


def test_one_copy_follows_the_served_version_and_goes_with_its_chain(run):
    (copy,), earlier = copies(run), run.served
    advance(run, 2)
    assert deltas_to_apply(run) == 2
    run.check(run.tensors)
    keep_up(run)
    assert (copies(run), deltas_to_apply(run), deltas_to_apply(run, earlier)) == ([copy], 0, MIN_DELTAS)
    assert copy.read_bytes() == b"".join(run.store.reader(run.served, verify=False).file_bytes())
    assert dict(run.store.reader(earlier).arrays())
    run.step({name: -tensor for name, tensor in run.tensors.items()})
    keep_up(run)
    assert not copies(run)


def test_every_piece_of_a_large_tensor_is_patched(tmp_path):
    advance(run := Run(tmp_path, vocab_size=PIECE // 64 + 100, tie_word_embeddings=True), MIN_DELTAS)
    keep_up(run)
    advance(run, 2)
    keep_up(run)
    assert deltas_to_apply(run) == 0
    run.check(run.tensors)


def test_a_copy_that_is_cut_while_it_is_patched_is_given_up(run, monkeypatch):
    def cutting(entry, tensor):
        os.truncate(copy, 0)
        return read_changes(entry, tensor)

    (copy,) = copies(run)
    advance(run)
    with monkeypatch.context() as patch:
        patch.setattr(reading, "read_changes", cutting)
        keep_up(run)
    assert not copies(run)
    run.check(run.tensors)


def test_a_copy_waits_for_its_readers(run):
    arrays = run.store.reader(run.served).arrays()
    next(arrays)
    advance(run)
    keep_up(run)
    assert deltas_to_apply(run) == 1 and list(arrays)
    keep_up(run)
    assert deltas_to_apply(run) == 0


def test_a_copy_that_was_left_half_patched_serves_only_what_it_was_on_its_way_to(run):
    earlier, tensors, (copy,) = run.served, run.tensors, copies(run)
    before = copy.read_bytes()
    advance(run, 2)
    keep_up(run)
    copy.write_bytes(copy.read_bytes()[: len(before) // 2] + before[len(before) // 2 :])
    Stamp.read(copy.parent).model_copy(update={"applied": len(earlier.files)}).write(copy.parent)
    assert deltas_to_apply(run) == 2
    run.check(run.tensors)
    later, run.served = run.served, earlier
    run.check(tensors)
    run.store.upkeep.follow([later]).join()
    assert deltas_to_apply(run, later) == 0 and dict(run.store.reader(later).arrays())


def test_two_policies_that_branch_get_a_copy_each(run):
    root = run.served, run.tensors
    advance(run)
    other, (run.served, run.tensors) = run.served, root
    advance(run)
    keep_up(run, other)
    assert (len(copies(run)), deltas_to_apply(run), deltas_to_apply(run, other)) == (2, 0, 0)


def test_a_copy_from_before_a_reboot_is_made_again(run):
    (copy,) = copies(run)
    Stamp.read(copy.parent).model_copy(update={"boot": f"not {working.this_boot()}"}).write(copy.parent)
    assert deltas_to_apply(run) == MIN_DELTAS
    keep_up(run)
    assert deltas_to_apply(run) == 0 and not copy.exists()


@pytest.mark.parametrize("way", ["whole", "delta", "slime"])
def test_a_damaged_copy_costs_no_update(run, tmp_path, way):
    flip_last_bit(*copies(run))
    new = stepped(run.tensors, 99)
    ways = {"whole": run.whole, "delta": run.delta}
    ways["slime"] = lambda new: save_slime_delta(run.tensors, new, tmp_path, 1, base=run.served.label)
    run.take(ways[way](new))
    assert not copies(run)
    run.check(new)


def test_an_export_neither_holds_a_copy_up_nor_depends_on_it(run, tmp_path):
    state = FleetState(store_id="", policies={DEFAULT: Policy(id=DEFAULT, version=run.served, kept=[])})
    flip_last_bit(*copies(run))
    write_folder(tmp_path / "out", StoreSource(run.store, lambda: state).files(ExportRequest()), print)
    assert run.store.ingest(tmp_path / "out", "again").checksum == run.served.checksum
    run.store.upkeep.follow([]).join()
    keep_up(run)
    with StoreSource(run.store, lambda: state).files(ExportRequest()):
        advance(run)
        keep_up(run)
        assert deltas_to_apply(run) == 0


@pytest.mark.parametrize(("room", "count"), [(2.5, 0), (3.5, 1)])
def test_a_copy_is_made_only_if_there_is_room_to_keep_it(tmp_path, monkeypatch, room, count):
    advance(run := Run(tmp_path), MIN_DELTAS)
    monkeypatch.setattr(
        shutil, "disk_usage", lambda _: SimpleNamespace(free=(room - len(copies(run))) * run.served.size)
    )
    for _ in range(3):
        keep_up(run)
        assert len(copies(run)) == count
        advance(run)


def test_a_full_disk_gets_the_room_of_the_copies(run, monkeypatch):
    def sync(path):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(ingest, "sync", sync)
    with pytest.raises(UpdateRefused, match="No space left"):
        advance(run)
    assert not copies(run)


@pytest.mark.parametrize("link", [0, 2])
def test_a_sound_copy_does_not_hide_a_damaged_chain(run, link):
    os.utime(path := chain(run)[link], ns=(0, 0))  # A clock's tick may be longer than this test.
    keep_up(run)
    flip_last_bit(path)
    new = stepped(run.tensors, 99)
    assert run.refuses(run.delta(new), InvalidCheckpoint, "checksum|damaged").field == BASE_FIELD
    with pytest.raises(InvalidCheckpoint, match="damaged"):
        run.store.reader(run.served).check()
    assert not run.step(new).chain
    run.check(new)

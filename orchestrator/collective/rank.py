"""The process that poses as one rank of a trainer's group, and copies its broadcasts into a file.

It runs as a script and needs only PyTorch and NumPy, so that the trainer's own Python can run it. It reads commands
and writes replies as lines of JSON. Any failure ends it, since a group that has missed a broadcast cannot go on.
"""

import ctypes
import itertools
import json
import os
import pickletools
import queue
import shutil
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist

_NCCL_ID = "broadcast_from/0/0"
_UNWRITTEN = 0xFF
"""Two such bytes end a NaN in every type, so a buffer that still ends in them was not filled with weights."""
_OVERLAP_BYTES = 2**26
"""A larger broadcast is written before the next begins, so that only one of them is in memory."""

Broadcast = Callable[[Any, int], object]
"""Fills a tensor of bytes from the rank of that number."""


class _NcclId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


def _vllm_nccl(store: Any, rank: int, world_size: int) -> Broadcast:
    """vLLM calls NCCL without a group of PyTorch's, and so does this. It has never run, as it needs two GPUs."""
    values = (value for _, value, _ in pickletools.genops(store.get(_NCCL_ID)))
    unique_id = _NcclId.from_buffer_copy(next(one for one in values if isinstance(one, bytes) and len(one) == 128))
    nccl, comm, zero = ctypes.CDLL("libnccl.so.2"), ctypes.c_void_p(), torch.zeros(1, device="cuda")

    def call(name: str, *arguments: object) -> None:
        if code := getattr(nccl, name)(*arguments):
            raise RuntimeError(f"{name} failed with code {code}")
        torch.cuda.synchronize()

    def in_place(tensor: Any) -> tuple[object, ...]:
        return ctypes.c_void_p(tensor.data_ptr()), ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(len(tensor))

    uint8, float32, add = 1, 7, 0
    call("ncclCommInitRank", ctypes.byref(comm), world_size, unique_id, rank)
    call("ncclAllReduce", *in_place(zero), float32, add, comm, None)
    return lambda tensor, source: call("ncclBroadcast", *in_place(tensor), uint8, source, comm, None)


def _vllm_backend(store: Any) -> str:
    """vLLM's routes name no back end, so it shows in the first key that the trainer adds to the store's own one."""
    while store.num_keys() < 2:
        time.sleep(0.01)
    return "nccl" if store.check([_NCCL_ID]) else "gloo"


def _connect(store: Any, rank: int, world_size: int, name: str, backend: str, timeout: timedelta) -> Broadcast:
    if name:  # SGLang and its trainers make a second group with this private function, as PyTorch has no public one.
        make, store = dist.distributed_c10d._new_process_group_helper, dist.PrefixStore(name, store)
        group, _ = make(world_size, rank, [], dist.Backend(backend), store, group_name=name, timeout=timeout)
    elif backend == "nccl":
        return _vllm_nccl(store, rank, world_size)
    else:
        group = dist.ProcessGroupGloo(store, rank, world_size, timeout)
    return lambda tensor, source: group.broadcast(tensor, source).wait()


def _write(file: int, data: memoryview, pieces: list[list[int]]) -> None:
    for start, size, place in pieces:
        rest = data[start : start + size]
        while rest:
            written = os.pwrite(file, rest, place)
            rest, place = rest[written:], place + written


class _Rank:
    def __init__(self) -> None:
        self._replies = os.fdopen(os.dup(1), "w", buffering=1)
        os.dup2(2, 1)  # gloo and NCCL print to the standard output.
        self._path: Path | None = None
        self._held: Any = None
        self._writer = ThreadPoolExecutor(1)

    def run(self) -> None:
        commands: queue.Queue[dict[str, Any]] = queue.Queue()
        threading.Thread(target=self._read, args=(commands,)).start()
        try:
            while True:
                command = commands.get()
                self._reply(getattr(self, command.pop("do"))(**command))
        except Exception as error:
            self._end(str(error).partition("\n")[0] or repr(error))

    def join(self, host: str, port: int, rank: int, world_size: int, name: str, backend: str, timeout: float) -> str:
        patience = timedelta(seconds=timeout)
        store = dist.TCPStore(host, port, world_size, timeout=patience)
        backend = backend or _vllm_backend(store)
        if backend == "nccl" and not torch.cuda.is_available():
            raise RuntimeError("the trainer uses NCCL, and the API's host has no GPU that PyTorch can use")
        self._device = "cuda" if backend == "nccl" else "cpu"
        self._buffers = itertools.cycle(torch.empty(2, _OVERLAP_BYTES, dtype=torch.uint8, device=self._device))
        self._broadcast = _connect(store, rank, world_size, name, backend, patience)
        threading.Thread(target=self._watch, args=(store,)).start()
        return backend

    def read(self, size: int) -> str:
        return bytes(self._receive([size], 0)).hex()

    def measure(self, sizes: list[int], source: int) -> int:
        """Take a broadcast that has one of these sizes, and keep it as the first of the next `copy`."""
        self._held = self._receive(sizes, source)
        return len(self._held)

    def copy(self, path: str, broadcasts: list[tuple[int, list[list[int]]]], source: int, is_new: bool) -> bool:
        """Each broadcast has its size, and the start, size and place in the file of each of its pieces."""
        self._path = Path(path)
        if is_new:  # If the file were made again after its loss, the earlier tensors would be zeros.
            self._path.parent.mkdir(parents=True)
            self._path.touch(0o600)
        file = os.open(path, os.O_WRONLY)
        writing: Future[None] = self._writer.submit(lambda: None)
        for size, pieces in broadcasts:
            data = self._receive([size], source) if self._held is None else self._held
            writing.result()
            writing = self._writer.submit(_write, file, data, pieces)
            data = self._held = None
            if size > _OVERLAP_BYTES:
                writing.result()
            self._reply(None)  # This shows that the transfer has not stalled.
        writing.result()
        os.close(file)
        return True

    def _receive(self, sizes: list[int], source: int) -> Any:
        """gloo accepts fewer bytes than it was told to expect, so each possible end of the buffer is marked."""
        buffer = next(self._buffers)[: max(sizes)]  # Fresh pages are slow, and one buffer may still be being written.
        if len(buffer) < max(sizes):
            buffer = torch.empty(max(sizes), dtype=torch.uint8, device=self._device)
        for size in sizes:
            buffer[max(size - 2, 0) : size] = _UNWRITTEN
        self._broadcast(buffer, source)
        data = buffer.cpu().numpy().data
        for size in sorted(sizes, reverse=True):
            if list(data[max(size - 2, 0) : size]) != [_UNWRITTEN] * 2:
                return data[:size]
        raise RuntimeError(f"a broadcast was shorter than the {min(sizes)} bytes that were announced, or ends in NaN")

    def _watch(self, store: Any) -> None:
        """The trainer hosts the store, so the store ends when the trainer does."""
        try:
            while store.num_keys():
                time.sleep(0.5)
        except Exception:
            self._end("the trainer has left the group")

    def _read(self, commands: queue.Queue[dict[str, Any]]) -> None:
        try:
            for line in sys.stdin:
                commands.put(json.loads(line))
        finally:  # The API has died, so nobody else would remove an unfinished file.
            if self._path:
                shutil.rmtree(self._path.parent, ignore_errors=True)
            os._exit(0)

    def _reply(self, result: object, key: str = "result") -> None:
        self._replies.write(json.dumps({key: result}) + "\n")

    def _end(self, cause: str) -> NoReturn:
        try:
            self._reply(cause[:1000], "error")
        finally:
            os._exit(1)  # A normal exit would wait for the group's threads.


if __name__ == "__main__":
    _Rank().run()

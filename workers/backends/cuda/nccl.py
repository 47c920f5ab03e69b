"""The exchange between GPUs. It has never run, and was only read against the source of nccl4py 0.7."""

import os
from importlib.util import find_spec

from orchestrator.errors import StartupError
from workers.backends.exchange import SharedMemory

_ID_BYTES = 128
_DEFAULTS = {
    "NCCL_SOCKET_IFNAME": "lo",  # The ranks are on one host, so nothing need listen beyond it.
    # With these two, NCCL takes its memory at once, and capturing a graph involves no other rank.
    "NCCL_RUNTIME_CONNECT": "0",
    "NCCL_GRAPH_REGISTER": "0",
}


def require() -> None:
    if not find_spec("nccl"):
        raise StartupError("--tensor-parallel-size needs NCCL on GPUs; install Regatta as regatta-rl[gpu]")


class Nccl:
    def __init__(self, host: SharedMemory, stream: int) -> None:
        """This waits for all the ranks. It uses the GPU of the calling thread's context."""
        os.environ.update(_DEFAULTS | os.environ)
        from nccl.bindings import nccl  # `nccl.core` takes only arrays, and a graph has plain addresses.

        unique_id = host.introduce(b"" if host.rank else bytes(nccl.get_unique_id()))[0][:_ID_BYTES]
        self._nccl, self._stream = nccl, stream
        self._communicator = nccl.comm_init_rank_scalable(host.ranks, host.rank, 1, bytearray(unique_id), 0)

    def gather(self, source: int, target: int, size: int) -> None:
        """This only queues it on the stream, or adds it to the graph that the stream is capturing."""
        self._nccl.all_gather(source, target, size, int(self._nccl.DataType.Uint8), self._communicator, self._stream)

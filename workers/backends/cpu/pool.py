"""The KV pool's memory. kv.py describes what is in it."""

import math
import threading
import time
from collections.abc import Sequence
from itertools import accumulate, groupby

import numpy as np

from workers.backends.memory import MIB, reserve
from workers.backends.paddle_tensors import as_tensor

_QUIET = 0.1
"""Seconds without a step after which the engine counts as idle."""
_MOST_AHEAD = 512 * MIB
_PIECE = 2 * MIB
"""A step that begins while pages are being touched waits for this much at most."""


class Pool:
    """A page costs no memory until it is first written, and that write is slow, above all on a virtual machine.

    Blocks are first used in order. So an idle engine pre-faults as many more as it has used, up to a limit.
    """

    def __init__(self, num_blocks: int, layer_words: Sequence[int]) -> None:
        """`layer_words` has the size of a block in each layer."""
        self.num_blocks, self._block_bytes = num_blocks, 4 * sum(layer_words)
        self.words = reserve((num_blocks * sum(layer_words),))
        self._tensor = as_tensor(self.words)
        starts = [num_blocks * words for words in accumulate(layer_words[:-1], initial=0)]
        self._layers = [layer.reshape(num_blocks, -1) for layer in np.split(self.words, starts[1:])]
        self.addresses = [self._tensor.data_ptr() + 4 * start for start in starts]
        runs = (list(run) for _, run in groupby(zip(self.addresses, layer_words, strict=True), lambda layer: layer[1]))
        self.equal_layers = [(len(run), *run[0]) for run in runs]
        """For each run of layers whose blocks have one size: how many they are, their address and that size."""
        self._lock = threading.Lock()
        self._used = self._touched = self._wanted = 0
        self._idle_from = 0.0
        self._toucher: threading.Thread | None = None

    def use(self, last_block: int) -> None:
        """A step is about to start, and its tables name no block above this one."""
        with self._lock:
            if last_block >= self._used:
                self._used = used = last_block + 1
                self._touched = max(self._touched, used)
                self._wanted = min(used + min(used, _MOST_AHEAD // self._block_bytes), self.num_blocks)
            self._idle_from = math.inf

    def rest(self) -> None:
        """A step has ended. Unless another starts soon, the engine is idle."""
        with self._lock:
            self._idle_from = time.monotonic() + _QUIET
            if self._toucher is None and self._touched < self._wanted:
                # Paddle aborts the process if a daemon thread frees a tensor while the interpreter exits.
                self._toucher = threading.Thread(target=self._touch_ahead, name="pool", daemon=False)
                self._toucher.start()

    def close(self) -> None:
        """Stop touching, so that nothing but the caller keeps the memory."""
        with self._lock:
            self._wanted, toucher = 0, self._toucher
        if toucher:
            toucher.join()

    def _touch_ahead(self) -> None:
        layer = end = 0
        while True:
            with self._lock:
                if self._touched >= self._wanted or not threading.main_thread().is_alive():
                    self._toucher = None
                    return
                if (wait := self._idle_from - time.monotonic()) <= 0:
                    if layer == 0:  # Every layer must reach the same end, although steps may come in between.
                        end = min(self._touched + _PIECE // self._layers[0].strides[0] + 1, self._wanted)
                    self._layers[layer][self._touched : end] = 0
                    if (layer := (layer + 1) % len(self._layers)) == 0:
                        self._touched = max(self._touched, end)
            time.sleep(_QUIET if wait > 0 else 1e-4)  # Even the short sleep lets a waiting step take the lock.

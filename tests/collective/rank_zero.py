"""A trainer's side of a group, with the real PyTorch and gloo. `trainer.py` starts it, and calls its methods."""

import json
import os
import pickle
import sys
from datetime import timedelta
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.distributed as dist
from safetensors.torch import load_file

PATIENCE = timedelta(seconds=120)


def as_bytes(tensor):
    return tensor.contiguous().view(-1).view(torch.uint8)


def packed(tensors, layout, limit):
    """vLLM's packings are written here as its senders behave, and not as the receiver computes them."""
    if layout == "separate":
        yield from tensors
    elif layout == "flat":
        yield torch.cat([as_bytes(tensor) for tensor in tensors])
    elif layout == "whole":
        waiting = []
        for tensor in tensors:
            waiting.append(as_bytes(tensor))
            if sum(map(len, waiting)) > limit:
                yield torch.cat(waiting)
                waiting = []
        yield from [torch.cat(waiting)] if waiting else []
    else:
        chunk = torch.empty(0, dtype=torch.uint8)
        for tensor in tensors:
            chunk = torch.cat([chunk, chunk.new_zeros(-len(chunk) % 16), as_bytes(tensor)])
            while len(chunk) > limit - 16:
                yield chunk[:limit]
                chunk = chunk[limit:]
        yield from [chunk] if len(chunk) else []


class RankZero:
    def __init__(self):
        self._groups, self._weights = {}, {}

    def join(self, port, name="", rank=0):
        store = dist.TCPStore("127.0.0.1", port, 2, is_master=rank == 0, timeout=PATIENCE, use_libuv=bool(name))
        if name:
            make, store = dist.distributed_c10d._new_process_group_helper, dist.PrefixStore(name, store)
            group, _ = make(2, rank, [], dist.Backend("gloo"), store, group_name=name, timeout=PATIENCE)
            # PyTorch's registries would keep the group alive, and refuse its name the next time.
            world = dist.distributed_c10d._world
            for registry in (world.pg_map, world.pg_names, world.pg_backend_config, world.pg_to_tag):
                registry.pop(group)
            world.tags_to_pg.clear()
            dist.distributed_c10d._unregister_process_group(name)
        else:
            group = dist.ProcessGroupGloo(store, rank, 2, PATIENCE)
        self._groups[name] = group, store

    def leave(self):
        self._groups.clear()

    def load(self, path):
        self._weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
        return self._described()

    def send(self, names, name="", layout="separate", limit=0, halved=False):
        tensors = [self._weights[one].half() if halved else self._weights[one] for one in names]
        self._broadcast(packed(tensors, layout, limit), name)

    def send_and_die(self, names, name):
        self.send(names, name)
        os._exit(1)

    def receive(self, names, name):
        self._broadcast((torch.empty_like(self._weights[one]) for one in names), name)

    def send_layers(self, layers, metadata=None):
        """prime-rl's form. `metadata` replaces the first layer's."""
        self._broadcast([torch.tensor([len(layers)])])
        for names in layers:
            by_type = {}
            for name in names:
                by_type.setdefault(self._weights[name].dtype, {})[name] = self._weights[name]
            lists = {dtype: [(key, t.shape, t.numel()) for key, t in some.items()] for dtype, some in by_type.items()}
            listing = bytes.fromhex(metadata) if metadata else pickle.dumps(lists)
            self._broadcast([torch.tensor([len(listing)]), torch.ByteTensor(list(listing))])
            self._broadcast(torch.cat([one.flatten() for one in some.values()]) for some in by_type.values())

    def through_trl(self, url, port, layout, limit):
        """Run TRL's own client. Only what it takes from vLLM and CUDA is replaced."""
        from trl.generation import vllm_client

        def open_endpoint(init_info):
            self.join(init_info["master_port"])
            return SimpleNamespace(group=SimpleNamespace())

        def producer(iterator, post_iter_func, **_):
            self._broadcast(packed(map(post_iter_func, iterator), layout, limit))

        stand_ins = {"open_trainer_endpoint": open_endpoint, "packed_nccl_broadcast_producer": producer}
        stand_ins |= {"is_vllm_available": lambda: True, "_HAS_STATEFUL_TRAINER_ENGINE": True}
        with patch.multiple(vllm_client, create=True, get_ip=lambda: "127.0.0.1", **stand_ins):
            client = vllm_client.VLLMClient(url, group_port=port)
            client.init_communicator("cuda")
            metadata = [(name, *entry) for name, entry in self._described().items()]
            client.update_named_params(metadata, iter(self._weights.items()))

    def _described(self):
        return {name: (str(one.dtype).removeprefix("torch."), list(one.shape)) for name, one in self._weights.items()}

    def _broadcast(self, tensors, name=""):
        for tensor in tensors:
            self._groups[name][0].broadcast(tensor, 0).wait()


if __name__ == "__main__":
    replies, rank_zero = os.fdopen(os.dup(1), "w", buffering=1), RankZero()
    os.dup2(2, 1)
    for line in sys.stdin:
        method, arguments, options = json.loads(line)
        try:
            reply = {"result": getattr(rank_zero, method)(*arguments, **options)}
        except Exception as error:
            reply = {"error": repr(error)}
        print(json.dumps(reply), file=replies)

"""A trainer that sends weights as the stock ones do: it calls a route while its rank broadcasts."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.stack import ROOT, clean_environment, free_port

GROUP = "update_weight_group"
ENDED = {"error": "the rank has ended"}


class Rank:
    """The process of `rank_zero.py`. Importing PyTorch takes seconds, so tests share one."""

    def __init__(self, python):
        environment = clean_environment() | {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
        command, pipe = [python, "-m", "tests.collective.rank_zero"], subprocess.PIPE
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, cwd=ROOT, env=environment)

    def __call__(self, method, *arguments, **options):
        """Returns its `result` or its `error`."""
        print(json.dumps([method, arguments, options]), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline() or "null") or ENDED

    def close(self):
        self.process.kill()
        self.process.wait()


class GroupTrainer:
    def __init__(self, rank, http, prefix=""):
        self.rank, self.http, self._prefix = rank, http, prefix
        self.pool = ThreadPoolExecutor(2)

    def load(self, folder):
        self.tensors = self.rank("load", str(Path(folder, "model.safetensors")))["result"]
        return list(self.tensors)

    def post(self, path, **body):
        return self.http.post(self._prefix + path, json=body)

    def during(self, path, body, *work, **options):
        """Returns the route's reply, and keeps the rank's in `sent`."""
        reply = self.pool.submit(self.post, path, **body)
        self.sent = self.rank(*work, **options)
        return reply.result()

    def join(self, name=GROUP, **more):
        """AReaL sends the port as text."""
        body = {"master_address": "localhost", "master_port": str(port := free_port()), "rank_offset": 1}
        body |= {"world_size": 2, "group_name": name, "backend": "gloo"}
        return self.during("/init_weights_update_group", body | more, "join", port, name)

    def join_as_vllm(self, **more):
        info = {"master_address": "127.0.0.1", "master_port": (port := free_port()), "rank_offset": 1, "world_size": 2}
        self.rank("leave")
        return self.during("/init_weight_transfer_engine", {"init_info": info | more}, "join", port)

    def join_as_prime_rl(self):
        body = {"host": "localhost", "port": (port := free_port()), "rank_offset": 0, "inference_world_size": 1}
        self.rank("leave")
        return self.during("/init_broadcaster", body | {"timeout": 1200}, "join", port)

    def announcing(self, names, name=GROUP, **more):
        dtypes, shapes = zip(*(self.tensors[one] for one in names), strict=True)
        return {"names": names, "dtypes": dtypes, "shapes": shapes, "group_name": name} | more

    def bucket(self, names, name=GROUP, halved=False, **more):
        body, layout = self.announcing(names, name, **more), "flat" if "load_format" in more else "separate"
        return self.during("/update_weights_from_distributed", body, "send", names, name, layout, halved=halved)

    def bucket_as_vllm(self, names, layout="separate", limit=0, announce=True):
        body = self.announcing(names)
        info = {"names": names, "dtype_names": body["dtypes"], "shapes": body["shapes"]} if announce else {"names": []}
        return self.during("/update_weights", {"update_info": info}, "send", names, "", layout, limit)

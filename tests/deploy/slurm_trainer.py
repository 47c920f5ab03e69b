"""A trainer that finds its fleet in each way, and then exits with the status that the file exit-JOB comes to hold."""

import os
import signal
import sys
from pathlib import Path

import httpx

from orchestrator import Client
from tests.stack import until

signal.signal(signal.SIGUSR1, lambda *_: print("the trainer was warned", flush=True))
with Client() as client:
    client.generate([1, 2, 3], max_tokens=2, ignore_eos=True)
request = {"prompt": [1, 2, 3], "max_tokens": 2, "ignore_eos": True}
key = {"Authorization": f"Bearer {os.environ['REGATTA_API_KEY']}"}
with httpx.Client(trust_env=False, timeout=60) as http:
    http.post(os.environ["REGATTA_API_URL"] + "/v1/completions", json=request, headers=key).raise_for_status()
    http.post(os.environ["REGATTA_LOCAL_URL"] + "/v1/completions", json=request).raise_for_status()
print(f"the trainer runs with {sys.argv[1:]} on GPUs {os.environ.get('CUDA_VISIBLE_DEVICES')}.", flush=True)
order = Path(f"exit-{os.environ['SLURM_JOB_ID']}")
sys.exit(int(until(lambda: order.exists() and order.read_text(), timeout=3600, interval=0.2)))

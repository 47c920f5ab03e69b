"""Runs a command over the stand-in driver in libcuda.c: `python -m tests.gpu.stand_in python ...`.

The command finds two GPUs that compute nothing. It does not find Paddle, whose CPU build has no memory on them.
"""

import os
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path


def build(folder):
    headers = Path(find_spec("triton").origin).parent / "backends/nvidia/include"
    library = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", folder / "libcuda.so.1"]
    subprocess.run(
        ["cc", "-Wall", "-Werror", f"-I{headers}", Path(__file__).with_name("libcuda.c"), *library], check=True
    )
    (folder / "sitecustomize.py").write_text("import sys\nsys.modules['paddle'] = None\n")
    return folder


def environment(folder, *, capability=90, version=13040, memory_mib=80 << 10):
    """`version` is that of CUDA, as the driver gives it: 12.8 is 12080."""
    settings = {"CAPABILITY": capability, "VERSION": version, "MEMORY_MIB": memory_mib, "ID": os.getpid()}
    paths = {
        name: os.pathsep.join(filter(None, [str(folder), os.environ.get(name)]))
        for name in ("LD_LIBRARY_PATH", "PYTHONPATH")
    }
    triton = {"TRITON_INTERPRET": "0", "TRITON_LIBCUDA_PATH": str(folder)}
    return os.environ | paths | triton | {f"STAND_IN_{name}": str(value) for name, value in settings.items()}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(subprocess.call(sys.argv[1:], env=environment(build(Path(temporary)))))

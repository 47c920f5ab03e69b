"""Training steps that change few values, and the folders in which slime would publish them."""

import json
import zlib

import blake3
import numpy as np
import xxhash
import zstandard
from safetensors.numpy import save_file

from tests.tiny import write_tiny_model

CHECKSUMS = {
    "xxh3-128": xxhash.xxh3_128_hexdigest,
    "blake3": lambda data: blake3.blake3(data).hexdigest(),
    "adler32": lambda data: f"{zlib.adler32(data):08x}",
}


def stepped(tensors, seed, share=0.02):
    """The same tensors, with `share` of each matrix's values scaled far enough to move a log-probability."""
    generator, result = np.random.default_rng(seed), {}
    for name, tensor in tensors.items():
        result[name] = changed = tensor.copy()
        if tensor.ndim >= 2:
            chosen = generator.random(tensor.shape) < share
            changed[chosen] = (tensor[chosen].astype(np.float32) * -1.25).astype(tensor.dtype)
    return result


def save_model(tensors, folder, **config):
    save_file(tensors, write_tiny_model(folder, **config) / "model.safetensors")
    return folder


def save_slime_delta(old, new, parent, version, *, base=None, encoding="xor", checksum="xxh3-128", edit=bytes):
    """Write the changed tensors in two shards. `edit` changes a tensor's data before it is compressed."""
    folder = parent / f"weight_v{version:06}"
    folder.mkdir(parents=True)
    data = {name: [side[name].reshape(-1).view(np.uint8) for side in (old, new)] for name in new}
    changed, weight_map = [name for name, (before, after) in data.items() if (before != after).any()], {}
    for number, names in enumerate(filter(None, (changed[::2], changed[1::2]))):
        shard, entries = f"model-{number:05}-of-00002.safetensors", {}
        for name in names:
            before, after = data[name]
            positions = np.nonzero(before != after)[0].astype("<u4")
            listed = len(positions).to_bytes(4, "little") + positions.tobytes() + after[positions].tobytes()
            plain = (before ^ after).tobytes() if encoding == "xor" else listed
            entries[name] = np.frombuffer(zstandard.compress(edit(plain), 1), np.uint8)
        save_file(entries, folder / shard, {name: CHECKSUMS[checksum](data[name][1].tobytes()) for name in names})
        weight_map |= dict.fromkeys(names, shard)
    metadata = {
        "version": f"{version:06}",
        "base_version": f"{version - 1:06}" if base is None else base,
        "delta_encoding": encoding,
        "compression_format": "zstd",
        "checksum_format": checksum,
    }
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": metadata, "weight_map": weight_map}))
    return folder

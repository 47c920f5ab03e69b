"""What the receiver decides before it connects or takes memory. Nothing here needs PyTorch or opens a connection."""

import pickle
from functools import reduce
from ipaddress import ip_network

import pytest

from orchestrator.checkpoints.architecture import Architecture
from orchestrator.collective.hosts import HostRefused, choose, parse_address
from orchestrator.collective.layouts import broadcasts, length
from orchestrator.collective.pickles import read_layer
from orchestrator.collective.transfer import Expected, Transfer
from orchestrator.errors import InvalidCheckpoint, InvalidRequest
from tests.stack import free_port
from tests.tiny import tiny_config

HERE, THERE, THIRD = "198.51.100.1", "198.51.100.2", "203.0.113.3"


def chosen(named, caller, *listed):
    addresses, networks = list(map(parse_address, named)), list(map(ip_network, listed))
    return choose(addresses, caller and parse_address(caller), {parse_address(HERE)}, networks)


@pytest.mark.parametrize(
    ("named", "caller", "listed", "address"),
    [
        ([HERE], "127.0.0.1", [], HERE),
        (["127.0.1.1"], HERE, [], "127.0.1.1"),
        (["0.0.0.0"], "::1", [], "127.0.0.1"),
        ([THERE], f"::ffff:{THERE}", [], THERE),
        ([THIRD, THERE], THERE, [], THERE),
        ([THIRD], THERE, ["203.0.113.0/24"], THIRD),
        ([THIRD], None, [THIRD], THIRD),
    ],
)
def test_a_caller_may_name_its_own_host_or_a_listed_one(named, caller, listed, address):
    assert chosen(named, caller, *listed) == address


@pytest.mark.parametrize(
    ("named", "caller"),
    [
        *((named, THERE) for named in (THIRD, HERE, "127.0.0.1", "0.0.0.0", "::", "::ffff:127.0.0.1")),
        (THERE, "127.0.0.1"),
        ("127.0.0.1", None),
    ],
)
def test_any_other_host_is_refused(named, caller):
    with pytest.raises(HostRefused, match="--collective-hosts"):
        chosen([named], caller, "203.0.113.4")


def test_each_layout_has_the_broadcasts_of_its_sender():
    def lengths(layout):
        return list(map(length, broadcasts(layout, [10, 0, 100, 14, 2, 64], 70)))

    assert lengths("separate") == [10, 0, 100, 14, 2, 64]
    assert lengths("flat") == [190]
    assert lengths("whole") == [110, 80]
    assert lengths("split") == [64, 52, 64, 32]
    with pytest.raises(InvalidRequest, match="packed_buffer_size_bytes"):
        broadcasts("split", [2**36], 1024)


@pytest.mark.parametrize(
    "data",
    [
        b"",
        pickle.dumps(print),
        pickle.dumps([1]),
        pickle.dumps({"float32": [("a", (-1,), 1)]}),
        pickle.dumps({(1, 2): []}),
        pickle.dumps({"float32": [reduce(lambda inner, _: [inner, inner], range(60), [])]}),  # It prints as exabytes.
        b"\x80\x04Nr\xff\xff\xff\x7f.",  # This would make pickle's own reader take gigabytes.
    ],
)
def test_a_layers_metadata_must_be_plain(data):
    with pytest.raises(InvalidCheckpoint, match="metadata"):
        read_layer(data)


@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        ([("model.norm.weight", "float32", (65,))], "has shape"),
        ([("model.norm.weight", "int8", (64,))], "convert it"),
        ([("model.layers.2.input_layernorm.weight", "float32", (64,))], "unexpected tensor"),
        ([("model.norm.weight", "float32", (64,)), ("module.model.norm.weight", "float32", (64,))], "twice"),
        ([("model.layers.0.mlp.up_proj.lora_A.weight", "float32", (4, 64))], "LoRA"),
        ([("model.rotary_emb.inv_freq", "float32", (2**39,))], "larger than any checkpoint"),
    ],
)
def test_an_announcement_is_checked_against_the_architecture(tmp_path, tensors, words):
    transfer = Transfer(Expected(Architecture.from_config(tiny_config())), tmp_path, is_explicit=True)
    with pytest.raises(InvalidCheckpoint, match=words):
        transfer.announce(tensors)


def test_without_pytorch_the_routes_say_what_to_install(http):
    if http.get("/server_info").json()["vllm_config"]["weight_transfer_config"]:
        pytest.skip("this environment has PyTorch")
    reply = http.post("/init_broadcaster", json={"host": "127.0.0.1", "port": free_port()})
    assert reply.status_code == 400 and "regatta-rl[collective]" in reply.text

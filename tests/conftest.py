import secrets
import signal

import pytest

from tests.stack import Stack
from tests.tiny import write_tiny_model
from tests.torch_python import torch_python  # noqa: F401  Pytest finds the fixture here.

# Files are handed to the pytest processes in order. One of these, started late, would end the run on a single core.
_LONG = (
    "tests/backends/test_cpu.py",
    "tests/ledger/test_replies.py",
    "tests/chaos/",
    "tests/supervisor/",
    "tests/consumer/",
    "tests/coordinator/",
    "tests/backends/",
    "tests/scale/",
    "tests/releases/",
)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: next((at for at, path in enumerate(_LONG) if item.nodeid.startswith(path)), len(_LONG)))


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Three sets of weights for one tiny Llama. A fleet starts on the first."""
    folder = tmp_path_factory.mktemp("models")
    return [write_tiny_model(folder / f"model {seed}", seed=seed) for seed in range(3)]


@pytest.fixture
def stack(tmp_path, models):
    """A Redis of this test's own, on which it starts the roles that it needs."""
    with Stack(tmp_path, models[0]) as stack:
        yield stack


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed:
        stacks = {value for value in getattr(item, "funcargs", {}).values() if isinstance(value, Stack)}
        report.sections += [("process logs", stack.logs()) for stack in stacks]
    return report


@pytest.fixture(scope="session")
def _shared_fleet(tmp_path_factory, models):
    with Stack(tmp_path_factory.mktemp("fleet"), models[0]) as stack:
        stack.start(coordinator={"served_model_name": "tiny"}, max_num_seqs=16)
        yield stack


@pytest.fixture
def fleet(_shared_fleet, models):
    """A coordinator and one worker that tests share: idle, running, and on `models[0]` under some label."""
    _shared_fleet.reset()
    _shared_fleet.client.update_weights(models[0])
    yield _shared_fleet
    _shared_fleet.reset()


@pytest.fixture(scope="session")
def _shared_api(_shared_fleet):
    return _shared_fleet.start_api()


@pytest.fixture
def http(fleet, _shared_api):
    """An HTTP client for an API in front of `fleet`."""
    return _shared_api


@pytest.fixture(scope="module")
def _keyed_api(_shared_fleet):
    """It ends with its module, because a client that has no key could otherwise find it in place of the open API."""
    key = secrets.token_urlsafe()
    http = _shared_fleet.start_api(host="0.0.0.0", env={"REGATTA_API_KEY": key})
    http.key, http.url, http.headers["Authorization"] = key, str(http.base_url), f"Bearer {key}"
    yield http
    http.process.stop()


@pytest.fixture
def keyed(fleet, _keyed_api):
    """A client, with the `key`, of an API in front of `fleet` that listens beyond loopback."""
    return _keyed_api


@pytest.fixture(params=["cpu", "portable"])
def kernels(request):
    return request.param


@pytest.fixture(scope="session")
def model_a(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("a"), seed=0, tie_word_embeddings=True)


@pytest.fixture(scope="session")
def model_b(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("b"), seed=1, tie_word_embeddings=True)


@pytest.fixture(autouse=True)
def children_can_be_interrupted():
    """A background job ignores SIGINT, and children inherit that. They do not inherit a handler."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)

import pytest

from tests.stack import Stack
from tests.tiny import write_tiny_model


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

import pytest

from tests.scale.recipes import FULL_SIZE, paced_fleet, size, write_long_model
from tests.stack import Stack


@pytest.fixture(scope="package")
def long_model(tmp_path_factory):
    return write_long_model(tmp_path_factory.mktemp("long"))


@pytest.fixture(scope="package")
def _shared_paced(tmp_path_factory, long_model):
    with paced_fleet(tmp_path_factory.mktemp("paced"), long_model, pace=size(400_000, 100_000)) as stack:
        stack.http = stack.start_api()
        yield stack


@pytest.fixture
def paced(_shared_paced):
    """A fleet that tests share, with an API as `http`."""
    yield _shared_paced
    _shared_paced.reset()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """At full size, `pytest -s` shows the slowest Redis call of each test."""
    stacks = [value for value in item.funcargs.values() if isinstance(value, Stack) and FULL_SIZE]
    for stack in stacks:
        stack.redis.config_set("slowlog-log-slower-than", 2000)
        stack.redis.config_set("slowlog-max-len", 100_000)
        stack.redis.slowlog_reset()
    outcome = yield
    for stack in stacks:
        calls = stack.redis.execute_command("SLOWLOG", "GET", -1, NEVER_DECODE=True)
        microseconds, words = max(((call[2], call[3]) for call in calls), default=(0, []))
        print(f"slowest Redis call: {microseconds / 1000} ms, {[word[:12] for word in words[:4]]}")
    return outcome

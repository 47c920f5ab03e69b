import pytest

from tests.tiny import write_tiny_adapter


@pytest.fixture(scope="session")
def adapters(tmp_path_factory, models):
    folder = tmp_path_factory.mktemp("adapters")
    return [write_tiny_adapter(folder / f"adapter {seed}", models[0], seed, rank=2 + seed) for seed in range(3)]

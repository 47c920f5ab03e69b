import pytest

from tests.collective.trainer import GroupTrainer, Rank
from tests.stack import until


@pytest.fixture(scope="package")
def ranks(torch_python):
    """The last one is in use. A test that kills it adds another."""
    ranks = [Rank(torch_python)]
    yield ranks
    for rank in ranks:
        rank.close()


@pytest.fixture(scope="package")
def _receiving_api(_shared_fleet, torch_python):
    http = _shared_fleet.start_api(collective_python=torch_python, env={"GLOO_SOCKET_IFNAME": "lo"})
    yield http
    http.process.destroy()


@pytest.fixture
def trainer(fleet, ranks, _receiving_api):
    """Once it has left, no receiver and no file may remain."""
    uploads = fleet.data_dir / "store" / "uploads"
    before = set(uploads.glob("*/"))
    yield GroupTrainer(ranks[-1], _receiving_api)
    ranks[-1]("leave")
    until(lambda: not _receiving_api.process.children() and set(uploads.glob("*/")) <= before)

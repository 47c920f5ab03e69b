import pytest

from tests.api.harnesses.fleet import CONTEXT, Scripted
from tests.text.reference.cases import HERE
from tests.tiny import write_tiny_model


@pytest.fixture(scope="module")
def _fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("harnesses")
    models = [write_tiny_model(folder / str(seed), seed, max_position_embeddings=CONTEXT) for seed in range(2)]
    with Scripted(folder, models[0]) as stack:
        # The plain implementation knows the log-probabilities only as they are before a grammar's mask.
        flags = {"chat_template": HERE / "templates/qwen3.jinja", "logprobs_mode": "raw_logprobs"}
        stack.start(coordinator=flags, engine="tests.api.harnesses.engine:ScriptedEngine")
        stack.http, stack.models = stack.start_api(), models
        stack.weights = {stack.client.status()["version"]: models[0]}
        yield stack


@pytest.fixture
def qwen(_fleet):
    yield _fleet
    _fleet.reset()

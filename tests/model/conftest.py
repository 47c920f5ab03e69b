import pytest

from tests.tiny import write_tiny_model


@pytest.fixture(params=["cpu", "portable"])
def kernels(request):
    return request.param


@pytest.fixture(scope="session")
def model_a(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("a"), seed=0, tie_word_embeddings=True)


@pytest.fixture(scope="session")
def model_b(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("b"), seed=1, tie_word_embeddings=True)

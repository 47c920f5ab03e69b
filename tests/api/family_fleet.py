"""A fleet with an API for one module's tests, on a tiny model of another family than the shared fleet's."""

from contextlib import contextmanager

from tests.stack import Stack
from tests.tiny import write_tiny_model


@contextmanager
def family_fleet(tmp_path_factory, model_type, **flags):
    """Its `folders` are two sets of weights, and `by_label` has the folder of each version that `serve` has made."""
    folder = tmp_path_factory.mktemp(model_type)
    folders = [write_tiny_model(folder / str(seed), seed, model_type=model_type) for seed in range(2)]
    with Stack(folder, folders[0]) as stack:
        stack.start(**flags).folders = folders
        stack.http = stack.start_api()
        yield stack


def serve(stack, number):
    stack.by_label[stack.client.update_weights(stack.folders[number])["version"]] = stack.folders[number]


def on_first_weights(stack):
    stack.reset()
    stack.by_label = {}
    serve(stack, 0)
    return stack

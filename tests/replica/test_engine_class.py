"""`--engine` names a class that follows `EngineProtocol`."""

from tests.checks import PROMPT, labels
from tests.scale.recipes import COLUMNS


class Unfinished:
    def __init__(self, settings, base):
        self.max_model_len = 512


def test_an_engine_written_from_scratch_serves_updates_pins_and_masks(stack, models):
    client = stack.start(engine=COLUMNS).client
    client.pin("0")
    assert [worker["outcome"] for worker in client.update_weights(models[1], "next")["workers"]] == ["swapped"]
    results = [client.generate(PROMPT, max_tokens=3, **asked) for asked in ({"weight_version": "0"}, {})]
    assert [labels(result["samples"][0]) for result in results] == [["0"], ["next"]]
    (sample,) = client.generate(PROMPT, max_tokens=3, top_k=1, return_sampling_mask=True)["samples"]
    assert sample["sampling_mask"] == [[token_id] for token_id in sample["token_ids"]]


def test_a_worker_names_what_its_engine_class_lacks(stack):
    worker = stack.start(workers=0).start_worker(engine=f"{__name__}:Unfinished")
    assert worker.wait(60) == 1
    assert "Unfinished lacks add, assign, block_size" in worker.log() and "max_model_len," not in worker.log()

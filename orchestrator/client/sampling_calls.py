"""The client's calls that sample and score."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from orchestrator.client import continuing
from orchestrator.client import prompts as prompting
from orchestrator.client.batch import Batch
from orchestrator.client.handle import Handle, abandon_on_interrupt, abandon_rollouts
from orchestrator.client.prompts import Ids, Prompt
from orchestrator.client.scoring import score_batch
from orchestrator.client.shapes import RolloutResult
from orchestrator.client.stream import RolloutStream
from orchestrator.client.tasks import TaskClient
from orchestrator.errors import InvalidRequest
from orchestrator.protocol.operations import GENERATE, ROLLOUTS
from orchestrator.protocol.progress import Listener
from orchestrator.protocol.rollouts import Rollout, Sampling


class SamplingClient(TaskClient):
    def __init__(self, redis_url: str | None, policy: str | None, on_progress: Listener | None) -> None:
        super().__init__(redis_url, policy, on_progress)
        self._streamed: WeakValueDictionary[str, Handle[RolloutResult]] = WeakValueDictionary()

    def encode(self, prompt: Prompt, /, **template_variables: Any) -> list[int]:
        """Return the token ids of text or chat messages. Keywords, such as `tools`, go to the chat template."""
        return prompting.encode(prompt, lambda: self.text().for_counting, **template_variables)

    def decode(self, token_ids: Ids, *, skip_special_tokens: bool = True, prompt: Ids = ()) -> str:
        """Return the text of token ids, as it follows `prompt`, which is a rollout's `prompt_token_ids`."""
        return self.text().decode(
            prompting.plain(token_ids), skip_special_tokens=skip_special_tokens, prompt=prompting.plain(prompt)
        )

    def rollout(self, prompt: Prompt | None = None, **sampling: Any) -> Handle[RolloutResult]:
        """Start a rollout, and return its handle without waiting. The arguments are those of `generate`.

        `continues=result`, with no other argument, goes on with a result's aborted samples as `continue_rollout` does.
        """
        with abandon_on_interrupt(self.tickets) as task_id:
            return continuing.start_rollout(self, task_id, prompt, sampling)

    def generate(self, prompt: Prompt | None = None, **sampling: Any) -> RolloutResult:
        """Sample from one prompt, and wait for the result. Ctrl-C cancels the rollout.

        A prompt is text, chat messages, or token ids in a list, an array or a tensor. The keywords are the fields of
        `Sampling`, `Routing` and `Labels`. Raises `InvalidRequest` for any other, or if the prompt and `max_tokens`
        exceed `max_model_len`; `NotFound` for an unknown policy; `Overloaded` if the queue is full; and `RolloutFailed`
        if the weights overflow or engines keep dying on it.
        """
        with abandon_on_interrupt(self.tickets) as task_id:
            return continuing.start_rollout(self, task_id, prompt, sampling).result()

    def continue_rollout(self, result: RolloutResult) -> RolloutResult:
        """Go on with a result's aborted samples, and wait. Ctrl-C cancels them.

        The new result has the same `id`, and each sample from its first token. With the same weights, a sample ends as
        it would have without the abort. The result is all that this needs, so it may have been saved as JSON by another
        process. A sample that ended as `stale`, `sampling_mask`, `constraint` or `grammar` stays as it is. The call
        fails once the rollout's policy has been dropped, even if its name has been used again.
        """
        return self.generate(continues=result) if continuing.can_continue(result) else result.copy()

    def generate_many(
        self, prompts: Iterable[Prompt | Mapping[str, Any]], *, max_in_flight: int = 256, **sampling: Any
    ) -> RolloutStream:
        """Start up to `max_in_flight` rollouts now, and another each time one is taken. `prompts` may be endless.

        An item is a prompt, or a row: a dict with `prompt`, `messages` or `prompt_token_ids`, and sampling fields that
        replace the call's. A row's `tags` are added to the call's, and fields such as an answer are left alone. With a
        shared `seed`, prompt `i` gets `seed + i`, so that the rollouts draw different random numbers.
        """
        if isinstance(prompts, str):
            raise InvalidRequest("prompts: this is one prompt; give a list, or use generate", "prompts")
        if isinstance(prompts, Mapping) or (hasattr(prompts, "columns") and hasattr(prompts, "iloc")):
            raise InvalidRequest(
                "prompts: iterating over this gives the names of its columns; give a list of rows, "
                'such as dataset.select(range(8)) or frame.to_dict("records")',
                "prompts",
            )
        if max_in_flight < 1:
            raise InvalidRequest("max_in_flight: must be at least 1", "max_in_flight")
        shared = prompting.arguments(None, sampling, self.text)
        seed = Sampling.parse({"seed": shared.get("seed")}).seed

        def prepare(index: int, item: Prompt | Mapping[str, Any]) -> Callable[[], Handle[RolloutResult]]:
            own = prompting.read_row(item, self.text)
            arguments = prompting.for_row(shared | {"seed": None if seed is None else (seed + index) % 2**63}, own)

            def send() -> Handle[RolloutResult]:
                handle = self.send_rollout(arguments)
                self._streamed[handle.id] = handle
                return handle

            return send

        return RolloutStream(self.tickets, prepare, prompts, max_in_flight)

    def score(
        self,
        batch: Batch,
        *,
        policy: str | None = None,
        weight_version: str | int | None = None,
        run: int | None = None,
        temperature: float = 1.0,
        priority: int = 0,
        timeout: float | None = None,
    ) -> NDArray[np.float32]:
        """Return the log-probabilities of a batch from `pad`, in the shape of its `logprobs` and 0 off its `loss_mask`.

        One version scores every row: `weight_version`, which is served or pinned, or else the one served now. The
        distribution is the model's own at `temperature`, without truncation or penalties, however the batch was drawn.
        Nothing is archived. Rows queue as rollouts of this `priority` do. They wait through a pause and outlast an
        abort, and Ctrl-C cancels them.
        """
        options = {"policy": policy, "weight_version": weight_version, "run": run, "temperature": temperature}
        return score_batch(self, batch, options | {"priority": priority, "timeout": timeout})

    def signature(self, prompt: Prompt | None = None, **sampling: Any) -> Any:
        """Return a rollout as a Celery signature, for chains, groups and chords. Its arguments are checked now."""
        rollout = Rollout.parse(self._with_policy(GENERATE, prompting.arguments(prompt, sampling, self.text)))
        self.check(rollout)
        # The queue travels with the signature, because the app that sends it on may be the trainer's own.
        keywords = rollout.model_dump(exclude_unset=True)
        return self.celery.signature(GENERATE, kwargs=keywords, immutable=True, queue=ROLLOUTS)

    def _end_streams(self) -> None:
        unread = [handle.id for reference in reversed(self._streamed.valuerefs()) if (handle := reference())]
        self.watcher.close()  # This comes first, or a stream's reader would take the cancelled rollouts for results.
        abandon_rollouts(self.tickets, unread)

"""The request fields that shape a reply of `choices`."""

from pydantic import AliasChoices, Field

from orchestrator.api.http.bodies import Fields


class StreamOptions(Fields):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Options(Fields):
    """The request fields that affect how the reply looks but not what is sampled."""

    request_id: str = Field(default="", max_length=1024, validation_alias=AliasChoices("request_id", "rid"))
    """The reply's `id`, by which it can be aborted. It may be reused, and is random by default. `rid` is the same."""
    stream: bool = False
    """Sends the reply as server-sent events."""
    stream_options: StreamOptions = StreamOptions()
    """`include_usage` adds a last event with `usage`, and `continuous_usage_stats` adds that to every event."""
    skip_special_tokens: bool = True
    """Leaves special tokens out of the text, and so out of the search for stop strings."""
    include_stop_str_in_output: bool = False
    """Keeps the string or token that ended a sample in its text. The ids always have it."""
    return_token_ids: bool = False
    """Adds `prompt_token_ids`, `token_ids` and `weight_versions` to each choice."""
    return_weight_versions: bool = False
    """The same as `return_token_ids`."""
    return_tokens_as_token_ids: bool = False
    """Log-probabilities name a token as `token_id:N`."""
    return_prompt_token_ids: bool = False
    """SGLang's way to ask for the prompt's ids in the reply."""

    @property
    def shows_ids(self) -> bool:
        return self.return_token_ids or self.return_weight_versions or self.return_prompt_token_ids

"""The request fields that shape a reply of `choices`."""

from pydantic import AliasChoices, Field

from orchestrator.api.http.bodies import Fields


class StreamOptions(Fields):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Options(Fields):
    """The request fields that affect how the reply looks but not what is sampled."""

    request_id: str = Field(default="", max_length=1024, validation_alias=AliasChoices("request_id", "rid"))
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    return_token_ids: bool = False
    return_weight_versions: bool = False
    return_tokens_as_token_ids: bool = False
    return_prompt_token_ids: bool = False

    @property
    def shows_ids(self) -> bool:
        return self.return_token_ids or self.return_weight_versions or self.return_prompt_token_ids

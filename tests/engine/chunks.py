"""Reads a step's columns as a chunk for each token. It runs on a GPU host too, which has no pydantic."""

import math

from orchestrator.protocol.samples import Chunk


def chunks_of(output, lanes=None):
    """`lanes` has the lane of each rollout that is not in the default one."""
    chunks, drawn = {}, output.drawn

    def add(rollout_id, index, *columns, **fields):
        version = output.versions[(lanes or {}).get(rollout_id, "")]
        chunks.setdefault(rollout_id, []).append(Chunk(index, *columns, *version, **fields))

    last_rows = {key: row for row, key in enumerate(output.samples)}
    for key, (finish_reason, stop_reason) in output.endings.items():
        if key not in last_rows:
            add(*key, [], [], [], finish_reason=finish_reason, stop_reason=stop_reason)
    for row, (key, top) in enumerate(zip(output.samples, _top_lists(drawn), strict=True)):
        fields = {"stale_kv": output.stale_kv[row]}
        if row == last_rows[key] and key in output.endings:
            fields["finish_reason"], fields["stop_reason"] = output.endings[key]
        if key[1] == 0 and (scores := output.prompt_scores.get(key[0])):
            fields["prompt_scores"] = {
                "logprobs": [None, *scores.logprobs.tolist()],
                "top_logprobs": [[], *_top_lists(scores)] if scores.top_ids.shape[1] else [],
                "version": output.versions[(lanes or {}).get(key[0], "")][0],
            }
        add(*key, [drawn.token_ids.item(row)], [drawn.logprobs.item(row)], [top] if top else [], **fields)
    return chunks


def _top_lists(drawn):
    rows = zip(drawn.top_ids.tolist(), drawn.top_logprobs.tolist(), strict=True)
    return [[pair for pair in zip(*row, strict=True) if pair[1] > -math.inf] for row in rows]

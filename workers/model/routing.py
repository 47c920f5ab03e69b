"""What `Router` describes, in NumPy."""

import numpy as np

from orchestrator.checkpoints.mlps import Router


def choose_experts(router: Router, logits: np.ndarray, choice_bias: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's experts and their weights, both as [rows, top_k]."""
    with np.errstate(all="ignore"):
        logits = logits[:, : router.num_experts]
        logits = logits + (logits - logits).sum(1, keepdims=True)  # One that is not finite makes the whole row NaN.
        if router.sigmoid:
            scores = sigmoid(logits)
        else:
            scores = np.exp(logits - logits.max(1, keepdims=True))
            scores /= scores.sum(1, keepdims=True)
        keys = logits if choice_bias is None else scores + choice_bias
        if router.top_groups < router.num_groups:
            groups = keys.reshape(len(keys), router.num_groups, -1)
            ranks = _descending(np.sort(groups)[..., -2:].sum(-1)).argsort()
            keys = np.where(ranks[..., None] < router.top_groups, groups, -np.inf).reshape(keys.shape)
        experts = _descending(keys)[:, : router.top_k]
        weights = np.take_along_axis(scores, experts, 1)
        if router.least_total is not None:
            weights /= np.maximum(weights.sum(1, keepdims=True), router.least_total)
        return experts, weights * np.float32(router.scale)


def sigmoid(values: np.ndarray) -> np.ndarray:
    return np.asarray(np.exp(-np.logaddexp(0, -values)))


def _descending(keys: np.ndarray) -> np.ndarray:
    return np.argsort(-keys, kind="stable")

"""Random draws, and the check of a back end's sampler against the portable one, which defines sampling."""

import numpy as np
from hypothesis import strategies as st

from workers.backends.portable.sampler import sample
from workers.model.draws import NO_MASK, NO_TOKEN, PROCESSED, RAW, TEMPERED, Draws, greedy_draws, mask_words


@st.composite
def sampler_cases(draw, vocabularies=(2, 31, 700, 5000), masks=False, constraints=False):
    """One row of logits, and one draw from it."""

    def one_of(*values):
        return draw(st.sampled_from(values))

    random, vocab = np.random.default_rng(draw(st.integers(0, 2**32))), one_of(*vocabularies)
    logits = (3 * random.standard_normal((1, vocab))).astype(np.float32).round(one_of(6, 0))  # Whole numbers tie.
    token_ids = random.permutation(vocab)[: one_of(0, vocab // 2)]
    table, top_k = greedy_draws(1), one_of(0, 1, 7, 500)
    table["uniform"], table["inverse_temperature"] = random.random(), one_of(1.0, 0.0, 0.3, 4.0)
    table["top_k"], table["top_p"], table["min_p"] = top_k * (top_k < vocab), one_of(1.0, 0.93, 0.31), one_of(0.0, 0.05)
    table["reported"] = one_of(PROCESSED, RAW, TEMPERED) if table["inverse_temperature"][0] else one_of(RAW, TEMPERED)
    table["forced_token"] = one_of(NO_TOKEN, NO_TOKEN, NO_TOKEN, vocab - 1)
    table["num_top_logprobs"], table["penalty_end"], table["repetition_penalty"] = (
        one_of(20, 0, 3),
        len(token_ids),
        1.25,
    )
    amounts = random.choice(np.float32([0, -1, 0.5, np.inf]), len(token_ids))
    masked = masks and table["forced_token"][0] == NO_TOKEN and one_of(True, False)
    table["mask_row"] = 0 if masked else NO_MASK
    draws = Draws(np.zeros(1, np.int64), table, token_ids, amounts, int(masked))
    if constraints and table["forced_token"][0] == NO_TOKEN and one_of(True, True, False):
        allowed = np.zeros((2, 32 * mask_words(vocab)), bool)
        allowed[:, :vocab] = random.random((2, vocab)) < one_of(0.5, 0.01, 0.0)
        allowed[1, random.choice(np.setdiff1d(np.arange(vocab), token_ids))] = True
        table["allowed_row"] = 1
        draws = draws._replace(allowed_bits=np.packbits(allowed, axis=1, bitorder="little").view(np.uint32))
    if constraints:  # About half of the entries become biases, which have no repetition penalty.
        draws = draws._replace(penalised_ids=np.where(random.random(len(token_ids)) < 0.5, -1 - token_ids, token_ids))
    return logits, draws


def assert_drawn_as_defined(drawn, logits, draws):
    expected = sample(logits, draws)
    listed = expected.top_logprobs > -np.inf
    np.testing.assert_array_equal(drawn.token_ids, expected.token_ids)
    if draws.num_masks:
        np.testing.assert_array_equal(drawn.mask_bits.view(np.uint32), expected.mask_bits)
    np.testing.assert_array_equal(drawn.top_ids[listed], expected.top_ids[listed])
    np.testing.assert_allclose(drawn.logprobs, expected.logprobs, rtol=1e-6, atol=1e-5)
    np.testing.assert_allclose(drawn.top_logprobs, expected.top_logprobs, rtol=1e-6, atol=1e-5)

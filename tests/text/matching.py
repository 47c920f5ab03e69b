"""Follows texts and random walks through a grammar, over a vocabulary of single bytes."""

import numpy as np

from orchestrator.text.grammar_source import enforceable_lark, first_fault, new_matcher, vocabulary

END = 255
BYTES = vocabulary([bytes([byte]) for byte in range(END)])


def compiled(**structured_outputs):
    """Raises `ValueError` for a grammar that is refused."""
    matcher = new_matcher(BYTES, enforceable_lark(structured_outputs))
    if fault := first_fault(matcher):
        raise ValueError(fault)
    return matcher


def allowed(matcher):
    return np.flatnonzero(np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")).tolist()


def accepts(origin, text):
    matcher = origin.deep_copy()
    for byte in text.encode():
        if byte not in allowed(matcher):
            return False
        matcher.consume_token(byte)
    return matcher.is_accepting()


def walk(origin, rng, longest=400):
    """Return a whole output, or `None` for one that grew too long. A few favoured bytes lead it to the edges."""
    matcher, output = origin.deep_copy(), bytearray()
    favoured = rng.choice([b"0", b"9", b"0.", b"9.-", b"ab,", b"\\u0061,", b'"ab,:', b"29-"])
    hurry = rng.choice([0.02, 0.1, 0.4])
    while len(output) < longest:
        options = allowed(matcher)
        assert not matcher.is_error(), (bytes(output), matcher.get_error())
        closing = [byte for byte in options if byte in b'"]}\xff']
        liked = [byte for byte in options if byte in favoured]
        is_closing = closing and rng.random() < hurry + len(output) / longest
        byte = rng.choice(closing if is_closing else liked if liked and rng.random() < 0.9 else options)
        if byte == END:
            return output.decode()
        output.append(byte)
        matcher.consume_token(byte)
    return None

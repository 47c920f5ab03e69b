"""Constraints whose masks the checker can work out by itself."""


def _ids(letters):
    return [3 + byte for byte in letters.encode()]


def draw_constraint(chance):
    """Returns a request's fields, and the allowed ids of its positions as a cycle. Most requests have no constraint.

    No longer token of the tiny vocabulary has a digit or a capital. The expression's mask changes at every position,
    so a sample that moves to another worker must bring its place in the expression along.
    """
    allowed = chance.sample(range(3, 300), 40)
    listed = {"allowed_token_ids": allowed}, [allowed]
    regex = {"structured_outputs": {"regex": "([0-4][5-9][A-F]){200}"}}, [_ids("01234"), _ids("56789"), _ids("ABCDEF")]
    return chance.choice([listed, regex, *[({}, None)] * 6])

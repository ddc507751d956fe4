"""The script stays minimal."""

import tokenize

from support.helpers import SCRIPT

MAX_TOKEN_COUNT = 13_330
COUNTED_TYPES = {tokenize.NAME, tokenize.NUMBER, tokenize.OP, tokenize.STRING}


def test_script_is_within_size_limit():
    """Only Python tokens count, so deleting comments or joining lines gains nothing."""
    with SCRIPT.open("rb") as file:
        token_types = [token.type for token in tokenize.tokenize(file.readline)]
    assert sum(map(token_types.count, COUNTED_TYPES)) <= MAX_TOKEN_COUNT

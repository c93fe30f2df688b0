"""Seeded mutations of valid bodies get a 200 or a 4xx response."""

import os
import random

import pytest

from tests.conformance.cases import CASES, get_case_body

ROUNDS = int(os.environ.get("MUTATION_ROUNDS", 60))
VALID = [case for case in CASES if case["want"].get("status", 200) == 200]
TOKENS = [
    *(bytes([byte]) for byte in b'[]{},:;"\\\n\r\t -.e0\x00\xff'),
    *b'null true NaN 1e999 [] {} "" 99999999999999999999999 {"b64":"AA"} \\ud800'.split(),
]


def mutate_body(body, rng):
    body = bytearray(body)
    for _ in range(rng.choice([1, 1, 2, 4])):
        offset, size = rng.randrange(len(body) + 1), rng.choice([0, 1, 1, 3, 8])
        body[offset : offset + size] = rng.choice(
            [b"", rng.choice(TOKENS), rng.randbytes(size), body[offset : offset + size] * 2]
        )
    return bytes(body[: rng.randrange(len(body) + 1)] if rng.random() < 0.1 else body)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", VALID, ids=[case["id"] for case in VALID])
def test_mutated_body_never_causes_a_server_error(call, case):
    rng = random.Random(case["id"])
    for _ in range(ROUNDS):
        body = mutate_body(get_case_body(case), rng)
        accept = rng.choice([case.get("accept"), "text/csv", "application/jsonlines", "*/*"])
        options = rng.choice([{}, {}, {"pad_value": 0}, {"error_lines": True}])
        attributes = case.get("attributes", "")
        response = call(case["model"], body, case["content_type"], accept, attributes, **options)
        assert response.status == 200 or 400 <= response.status < 500, (body, response.body)

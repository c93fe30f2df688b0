"""Equivalent scripts return equal responses."""

import json

import pytest

from tests.conformance.cases import assert_response_matches, get_case_body, parametrize_cases
from tests.handler_factories import (
    HANDLER_FACTORIES,
    INPUT_READING_FACTORIES,
    create_default_handler,
)


@pytest.fixture
def call(call_tfs):
    return call_tfs


@parametrize_cases
@pytest.mark.parametrize("create_handler", HANDLER_FACTORIES)
def test_every_case_with_every_handler_factory(call, case, create_handler):
    request = (
        get_case_body(case),
        case["content_type"],
        case.get("accept"),
        case.get("attributes", ""),
    )
    response = call(case["model"], *request, handler=create_handler())
    if case["id"] == "refuse/pixel-scale-unknown" and create_handler in INPUT_READING_FACTORIES:
        assert response.status == 200  # a script that reads pixels is responsible for scaling them
    elif response.status == 200:
        assert_response_matches(case["want"], 200, response.body)
        assert response == call(case["model"], *request, handler=create_default_handler())
    else:
        assert_response_matches(
            case["want"], response.status, json.dumps({"error": response.body.decode()})
        )

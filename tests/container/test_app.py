"""The kit extends the container's falcon app, and no other."""

import io
import sys
from contextvars import copy_context
from types import SimpleNamespace

import falcon
import pytest
from falcon.testing import TestClient

import inference_kit as ik
from inference_kit import testing
from inference_kit.container import app
from tests.fake_models import make_positive_model


def respond_with_text(data, context):
    outputs = ik.predict(ik.input_handler(data, context, error_lines=True), context)
    return str(outputs["y"].tolist()), "text/plain"


class Invocations:
    def on_post(self, req, resp):
        context = SimpleNamespace(
            **dict.fromkeys(("model_name", "model_version", "method", "rest_uri")),
            **dict.fromkeys(("custom_attributes", "content_length")),
            grpc_port=0,
            request_content_type="text/csv",
            accept_header="text/csv",
            server_override=testing._FakeServer(make_positive_model()),
        )
        resp.text, resp.content_type = respond_with_text(
            io.BytesIO(req.bounded_stream.read()), context
        )


@pytest.fixture
def main_app(monkeypatch):
    falcon_app = falcon.App()
    falcon_app.add_route("/", Invocations())
    monkeypatch.setattr(sys.modules["__main__"], "app", falcon_app, raising=False)
    return falcon_app


def post_body(falcon_app, body):
    return copy_context().run(
        TestClient(falcon_app).simulate_post, body=body, headers={"Accept": "text/csv"}
    )


def test_middleware_rejects_a_custom_response_that_lacks_a_row(main_app, monkeypatch):
    monkeypatch.setenv("TFS_DEFAULT_MODEL_NAME", "model")
    app.patch_app(ik.make_handler)
    assert post_body(main_app, "1\n3").text == "[1.0, 3.0]"
    response = post_body(main_app, "1\n-2\n3")
    assert response.status_code == 400 and "output_handler" in response.json["error"]


def test_app_outside_the_container_is_not_modified(main_app):
    app.patch_app(ik.make_handler)
    response = post_body(main_app, "1\n-2\n3")  # without the middleware, no row is dropped
    assert (response.status_code, response.text) == (400, "")

"""`ik.request()`, and the arrays that hooks receive."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import inference_kit as ik
from inference_kit import testing
from tests.calling import encode_image
from tests.fake_models import call_fake_model, make_echo_model
from tests.handler_factories import HANDLER_FACTORIES


def test_concurrent_requests_have_separate_views():
    barrier = threading.Barrier(8, timeout=60)

    def postprocess(outputs):
        barrier.wait()
        return {"x": ik.request().inputs["x"], "user": [ik.request().attributes["user"]]}

    def send_request(n):
        return call_fake_model(
            "echo_int32", [[n, n]], attributes=f"a=b, user={n}", postprocess=postprocess
        )

    with ThreadPoolExecutor(8) as pool:
        actual = [response.predictions for response in pool.map(send_request, range(8))]
    assert actual == [[{"x": [n, n], "user": str(n)}] for n in range(8)]


def test_inputs_have_the_shape_and_dtype_sent_to_the_model():
    recorded_inputs = []

    def postprocess(outputs):
        recorded_inputs.append(ik.request().inputs["x"])
        return outputs

    call_fake_model("echo_four_ids", np.array([[7]], "u1"), pad_value=0, postprocess=postprocess)
    assert recorded_inputs[0].dtype == np.int64 and recorded_inputs[0].tolist() == [[7, 0, 0, 0]]


def test_images_report_their_original_size():
    def postprocess(outputs):
        return [[image.width, image.height] for image in ik.request().pictures["x"]]

    image_file = encode_image(np.zeros((40, 90, 3), "u1"))
    assert call_fake_model(
        "echo_gray_2x3", image_file, "image/png", postprocess=postprocess
    ).predictions == [[90, 40]]


def test_request_raises_outside_a_request():
    assert call_fake_model("echo_int32", [[1, 2]]).status == 200
    with pytest.raises(ik.KitError, match="No request"):
        ik.request()


@pytest.mark.parametrize("create_handler", HANDLER_FACTORIES)
def test_flat_list_gets_flat_predictions(create_handler):
    assert call_fake_model(
        "echo_one_per_row", {"instances": [1, 2]}, handler=create_handler()
    ).predictions == [1, 2]


@pytest.mark.parametrize("create_handler", HANDLER_FACTORIES)
@pytest.mark.parametrize("body", ["[true, false]", '{"x": 1}\n{"x": 2}'])
def test_script_inputs_are_validated_like_request_values(create_handler, body):
    assert call_fake_model("echo_float32", body, handler=create_handler()).status == 400


@pytest.mark.parametrize("create_handler", HANDLER_FACTORIES)
def test_uint8_arrays_are_scaled_once(create_handler):
    response = call_fake_model(
        "echo_float_pixels", np.full((1, 1, 1, 3), 51, "u1"), handler=create_handler(pixels="0-1")
    )
    assert response.predictions == [[[[0.2] * 3]]]


class TestBroadcasting:
    @staticmethod
    def send_request(query, passage):
        def preprocess(inputs):
            return inputs["query"] + "/" + inputs["passage"]

        options = {"preprocess": preprocess, "request_inputs": {"query": str, "passage": str}}
        return call_fake_model("echo_text", {"query": query, "passage": passage}, **options)

    @pytest.mark.parametrize("query", ["q", ["q"]])
    def test_single_value_is_repeated(self, query):
        assert self.send_request(query, ["a", "b", "c"]).predictions == ["q/a", "q/b", "q/c"]

    def test_mismatched_lengths_are_rejected(self):
        assert self.send_request(["p", "q"], ["a", "b", "c"]).has_error(
            "2 of 'query'", "3 of 'passage'"
        )


def test_file_feeds_a_scalar_string_input():
    model = testing.Model(lambda x: {"size": len(x.item())}, {"x": (bytes, ())})
    image_file = encode_image(np.zeros((2, 2, 3), "u1"), "JPEG")
    assert call_fake_model(model, image_file, "image/jpeg").predictions == [len(image_file)]


def test_null_is_reported_as_a_missing_value():
    assert call_fake_model(make_echo_model("float32", (-1, 2)), [[1, None]]).has_error(
        "missing", "null"
    )

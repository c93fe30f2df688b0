import numpy as np

from inference_kit.tensors.signature import Signature, parse_tensor_specs
from inference_kit.tensors.synthetic import generate_synthetic_inputs

SPECS = {
    "pixels": ("uint8", (-1, -1, -1, 3)),
    "attention_mask": ("int32", (-1, -1)),
    "fixed": ("float16", (1, 3)),
    "image_bytes": bytes,
    "text": str,
    "optional": str | None,
}
SIGNATURE = Signature("serving_default", parse_tensor_specs(SPECS), {})


def test_inputs_match_the_signature():
    inputs = generate_synthetic_inputs(SIGNATURE, 2, image_file=b"JPEG\0")
    assert {name: (array.dtype.name, array.shape) for name, array in inputs.items()} == {
        "pixels": ("uint8", (2, 224, 224, 3)),
        "attention_mask": ("int32", (2, 8)),
        "fixed": ("float16", (1, 3)),
        "image_bytes": ("object", (2,)),
        "text": ("object", (2,)),
    }
    assert inputs["attention_mask"].all()
    assert (inputs["image_bytes"][1], inputs["text"][1]) == (b"JPEG\0", "some text")


def test_inputs_are_deterministic():
    np.testing.assert_equal(
        generate_synthetic_inputs(SIGNATURE), generate_synthetic_inputs(SIGNATURE)
    )

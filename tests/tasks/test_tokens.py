import json

import numpy as np
import pytest
from tokenizers import Padding, Tokenizer, Truncation

import inference_kit as ik
from inference_kit.errors import UsageError
from inference_kit.testing import Endpoint, Model
from tests.tasks.tokenizer_support import TOKENIZER, use_tokenizers_0

TEXTS = ["in Osloberg", "", ("Lee é", "in"), "in " * 20, ("in " * 9, "Lee " * 9)]
PADDINGS = [{}, {"direction": "left", "pad_type_id": 3}, {"length": 12}]
FIELDS = ("ids", "type_ids", "attention_mask")


def compile_tokenizer(max_length, document=TOKENIZER, **padding):
    spec = Tokenizer.from_str(json.dumps(document))
    spec.padding, spec.truncation = Padding(pad_id=1, **padding), Truncation(max_length)
    return spec.compile()


def load_tokenizer_0(**padding):
    with use_tokenizers_0() as library:
        tokenizer = library.Tokenizer.from_str(json.dumps(TOKENIZER))
    tokenizer.enable_padding(pad_id=1, **padding)
    return tokenizer


def assert_equal_to_encodings(tokens, encodings, has_spans):
    for field in FIELDS:
        assert tokens[field].tolist() == [getattr(encoding, field) for encoding in encodings]
    if has_spans:
        is_special = np.array([encoding.special_tokens_mask for encoding in encodings])[..., None]
        offsets = np.where(is_special, -1, [encoding.offsets for encoding in encodings])
        np.testing.assert_array_equal(np.stack([tokens["starts"], tokens["ends"]], -1), offsets)


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("texts", [TEXTS, TEXTS * 400], ids=["inline", "threaded"])
@pytest.mark.parametrize("document", [TOKENIZER, TOKENIZER | {"post_processor": None}])
def test_version_1_arrays_equal_the_library_batch(padding, texts, document):
    tokenizer = compile_tokenizer(10, document, **padding)
    assert_equal_to_encodings(ik.tokenize(tokenizer, texts), tokenizer.encode_batch(texts), False)


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("spans", [False, True])
def test_version_0_arrays_equal_the_library_batch(padding, spans):
    tokenizer = load_tokenizer_0(**padding)
    tokenizer.enable_truncation(10)
    tokens = ik.tokenize(tokenizer, TEXTS, spans)
    assert_equal_to_encodings(tokens, tokenizer.encode_batch(TEXTS), spans)


@pytest.mark.parametrize("stride", [0, 3, 6])
@pytest.mark.parametrize("question", [None, "Ann Lee"])
def test_windows_equal_the_library_overflow(stride, question):
    library, tokenizer = load_tokenizer_0(length=12), load_tokenizer_0()
    strategy = "only_second" if question else "longest_first"
    library.enable_truncation(12, stride=stride, strategy=strategy)
    contexts = ["Osloberg in " * count for count in range(15)]
    texts = [(question, context) for context in contexts] if question else contexts
    windows = [[encoding, *encoding.overflowing] for encoding in library.encode_batch(texts)]
    tokens = ik.tokenize(tokenizer, texts, spans=True, max_tokens=12, stride=stride)
    assert_equal_to_encodings(tokens, [window for row in windows for window in row], True)
    assert tokens["text_indices"].tolist() == [i for i, row in enumerate(windows) for _ in row]


def test_spans_need_version_0():
    with pytest.raises(UsageError, match="tokenizers<1"):
        ik.tokenize(compile_tokenizer(10), ["Ann"], spans=True)


def test_script_written_for_version_0_keeps_its_behavior():
    """The hooks are those that inference-kit 0.2.0 generated for a token classifier."""
    tokenizer = load_tokenizer_0()
    tokenizer.enable_truncation(max_length=5)

    def preprocess(inputs):
        texts = inputs["text"].tolist()
        tokens = ik.tokenize(tokenizer, texts, spans=True)
        ik.request().state.update(texts=texts, tokens=tokens)
        return {"input_ids": tokens["ids"]}

    def postprocess(outputs):
        state, scores = ik.request().state, ik.softmax(outputs["logits"])
        return {"entities": ik.entities(scores, ["O", "B-X"], state["texts"], state["tokens"])}

    handler = ik.make_handler(preprocess, postprocess, request_inputs={"text": str})
    model = Model(
        lambda input_ids: {"logits": np.eye(2)[(input_ids > 6) * 1]},
        inputs={"input_ids": ("int32", [-1, -1])},
    )
    response = Endpoint(handler, model).invoke({"instances": ["in Osloberg Oslo", "in"]})
    words = [[entity["word"] for entity in row] for row in response.json["predictions"]]
    assert words == [["Oslo", "berg"], []]


@pytest.mark.parametrize(
    ("texts", "message"),
    [(["." * 100_000], "100,000 characters"), (["in " * 600, *["in"] * 5000], "padded to the")],
)
def test_texts_above_the_memory_limit_are_rejected(texts, message):
    tokenizer = compile_tokenizer(512)
    handler = ik.make_handler(
        lambda inputs: ik.tokenize(tokenizer, inputs["text"].tolist())["ids"],
        request_inputs={"text": str},
        max_memory=30 << 20,
    )
    model = Model(lambda x: x, inputs={"x": ("int32", [-1, -1])})
    response = Endpoint(handler, model).invoke({"instances": texts})
    assert response.status == 413 and message in response.error

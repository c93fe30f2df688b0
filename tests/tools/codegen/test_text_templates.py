"""Text scripts, generated from flags or from Hugging Face configs beside a SavedModel."""

import json

import numpy as np
import pytest

from inference_kit.tfs.saved_model.records import hash_model_files
from inference_kit.tools.cli import main
from tests.tasks.tokenizer_support import TOKENIZER, VOCABULARY, use_tokenizers_0
from tests.tools.codegen.generation import (
    create_endpoint,
    get_graph_directory,
    run_generate,
    write_files,
)

CLS, PAD, SEP, UNK, ANN, LEE, IN, OSLO = range(8)
LOGITS = np.float32([[2, 0, -1]])
SENTENCE_MODULES = [
    {"path": "", "type": "sentence_transformers.models.Transformer"},
    {"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
    {"path": "2_Normalize", "type": "sentence_transformers.models.Normalize"},
]
CLASSIFIER = "BertForSequenceClassification"


def make_configs(architecture, labels=("a", "b", "c"), **overrides):
    config = {"model_type": "bert", "architectures": [architecture], "max_position_embeddings": 9}
    # As in all-MiniLM-L6-v2, tokenizer.json has a truncation that the configs override.
    truncation = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    return {
        "config.json": config | {"id2label": dict(enumerate(labels)), **overrides},
        "tokenizer.json": TOKENIZER | {"truncation": truncation},
    }


class RecordingClassifier:
    def __call__(self, input_ids, attention_mask):
        self.input_ids = input_ids.tolist()
        return {"logits": LOGITS.repeat(len(input_ids), 0)}


def create_classifier(directory, files, *flags):
    model = RecordingClassifier()
    return create_endpoint(directory, "text_classifier", model, *flags, files=files), model


def encode_tokens(input_ids, attention_mask):
    vectors = np.stack([input_ids, input_ids**2, np.ones_like(input_ids)], -1)
    return {"last_hidden_state": vectors, "pooler_output": vectors[:, 0]}


def test_text_classifier_accepts_texts_and_pairs(tmp_path):
    labels = ["", 'say "$hi"\n', "it's"]
    endpoint, model = create_classifier(tmp_path, make_configs(CLASSIFIER, labels))
    first, _ = endpoint.invoke({"instances": ["Ann " * 7, "Lee"]}).json["predictions"]
    expected_scores = np.exp(LOGITS[0]) / np.exp(LOGITS).sum()
    assert first == {"labels": labels, "scores": pytest.approx(expected_scores)}
    assert model.input_ids == [[CLS, *[ANN] * 7, SEP], [CLS, LEE, SEP, *[PAD] * 6]]
    pair, single = [[CLS, ANN, SEP, LEE, SEP]], [[CLS, ANN, SEP]]
    for body, content_type, expected in [
        ({"instances": [{"text": "Ann", "text_pair": "Lee", "id": 1}]}, None, pair),
        ("id,text\n1,Ann", "text/csv", single),
        ({"instances": [["Ann", "Lee"]]}, None, pair),
        ({"instances": [{"b64": "QW5u"}]}, None, single),
        (np.array([["Ann", "Lee"]]), None, pair),
        ("id,text_pair,text\n1,Lee,Ann", "text/csv", pair),
    ]:
        assert endpoint.invoke(body, content_type).text and model.input_ids == expected
    for body, content_type in [
        ("Ann, Lee", "text/csv"),
        ("text,text_pairs\nAnn,Lee", "text/csv"),
        ({"instances": [{"text": "Ann", "textpair": "Lee"}]}, None),
        ({"instances": [{"b64": "/w=="}]}, None),
    ]:
        assert endpoint.invoke(body, content_type).status == 400


def test_classifier_rejects_long_text_with_its_token_count(tmp_path):
    endpoint, _ = create_classifier(tmp_path, make_configs(CLASSIFIER))
    response = endpoint.invoke({"instances": ["Lee", "Ann " * 8]})
    assert response.status == 400
    assert "Row 1" in response.error and "has 10 tokens; the model's limit is 9" in response.error


def test_long_text_gets_an_error_line(tmp_path):
    endpoint, model = create_classifier(tmp_path, make_configs(CLASSIFIER), "--error-lines")
    body = f'"{"Ann " * 30}"\n"Lee"'
    lines = endpoint.invoke(
        body, "application/jsonlines", "application/jsonlines"
    ).text.splitlines()
    assert "32 tokens" in lines[0] and "labels" in lines[1]
    assert model.input_ids == [[CLS, LEE, SEP, *[PAD] * 6]]


@pytest.mark.parametrize(("side", "expected"), [("right", ANN), ("left", OSLO)])
def test_max_length_requests_truncation(tmp_path, side, expected):
    files = make_configs(CLASSIFIER) | {"tokenizer_config.json": {"truncation_side": side}}
    endpoint, model = create_classifier(tmp_path, files, "--max-length", 3)
    assert endpoint.invoke({"instances": ["Ann" + " in" * 20 + " Oslo"]}).status == 200
    assert model.input_ids == [[CLS, expected, SEP]]


def test_max_length_beyond_the_position_limit_is_rejected(tmp_path, capsys):
    files = make_configs(CLASSIFIER)
    assert run_generate(tmp_path, "text_classifier", "--max-length", 10, files=files) == 1
    assert "at most 9 tokens" in capsys.readouterr().err


def test_model_with_relative_positions_reads_all_tokens(tmp_path):
    files = make_configs(CLASSIFIER, model_type="deberta-v2", position_biased_input=False)
    endpoint, model = create_classifier(tmp_path, files)
    assert endpoint.invoke({"instances": ["Ann " * 600]}).status == 200
    assert len(model.input_ids[0]) == 602


def test_multi_label_config_selects_by_threshold(tmp_path):
    files = make_configs(CLASSIFIER, problem_type="multi_label_classification")
    endpoint, _ = create_classifier(tmp_path, files)
    assert endpoint.invoke({"instances": ["Ann"]}).json["predictions"][0]["labels"] == ["a", "b"]


@pytest.mark.parametrize(("is_split", "expected"), [(False, [SEP]), (True, [UNK] * 3)])
def test_split_special_tokens_is_applied(tmp_path, is_split, expected):
    files = make_configs(CLASSIFIER) | {"tokenizer_config.json": {"split_special_tokens": is_split}}
    endpoint, model = create_classifier(tmp_path, files)
    assert endpoint.invoke({"instances": ["Ann [SEP] Lee"]}).status == 200
    assert model.input_ids == [[CLS, ANN, *expected, LEE, SEP]]


def test_reranker_scores_each_passage_and_truncates(tmp_path):
    def score_by_length(input_ids, attention_mask):
        return {"logits": attention_mask.sum(1, keepdims=True) - 5.0}

    files = make_configs(CLASSIFIER, ["LABEL_0"])
    endpoint = create_endpoint(tmp_path, "reranker", score_by_length, files=files)
    response = endpoint.invoke({"query": "Ann", "passage": ["Lee", "in Oslo", "in " * 30]})
    assert response.json["predictions"] == pytest.approx(1 / (1 + np.exp([0, -1, -4])))


def make_sentence_configs(mode="mean", **pooling):
    return make_configs("BertModel") | {
        "modules.json": SENTENCE_MODULES,
        "1_Pooling/config.json": {"pooling_mode": mode, **pooling},
        "sentence_bert_config.json": {"max_seq_length": 6},
    }


@pytest.mark.parametrize(
    ("mode", "pool"), [("mean", np.mean), ("max", np.max), ("cls", lambda rows, axis: rows[0])]
)
def test_token_vectors_are_pooled_in_the_script(tmp_path, mode, pool):
    endpoint = create_endpoint(
        tmp_path, "encoder", encode_tokens, files=make_sentence_configs(mode)
    )
    predictions = endpoint.invoke({"instances": ["Lee", "Ann " * 9]}).json["predictions"]
    for actual, ids in zip(predictions, ([CLS, LEE, SEP], [CLS, *[ANN] * 4, SEP]), strict=True):
        expected = pool(encode_tokens(np.array([ids]), None)["last_hidden_state"][0], axis=0)
        np.testing.assert_allclose(actual, expected / np.linalg.norm(expected), rtol=1e-6)


def test_prompt_name_selects_a_prompt(tmp_path):
    def embed_text(text, **fields):
        return endpoint.invoke({"inputs": [text], **fields})

    config = {"prompts": {"query": "Ann ", "none": ""}, "default_prompt_name": "query"}
    files = make_sentence_configs() | {"config_sentence_transformers.json": config}
    endpoint = create_endpoint(tmp_path, "encoder", encode_tokens, files=files)
    expected = embed_text("Ann Lee", prompt_name="none").json
    assert embed_text("Lee").json == embed_text("Lee", prompt_name="query").json == expected
    assert embed_text("Lee", parameters={"prompt_name": "none"}).json != expected
    assert "prompt_name" in embed_text("Lee", prompt_name="passage").error


def test_prompt_name_is_rejected_if_pooling_excludes_the_prompt(tmp_path):
    files = make_sentence_configs(include_prompt=False)
    files["config_sentence_transformers.json"] = {"prompts": {"query": "Ann "}}
    endpoint = create_endpoint(tmp_path, "encoder", encode_tokens, files=files)
    assert "prompt_name" in endpoint.invoke({"inputs": ["Lee"], "prompt_name": "query"}).error


@pytest.mark.parametrize("template", ["text", "embeddings"])
def test_text_is_not_truncated_without_a_config(tmp_path, template):
    write_files(tmp_path / "hub", {"tokenizer.json": TOKENIZER})
    flags = ("--template", template, "--tokenizer", tmp_path / "hub")
    endpoint = create_endpoint(tmp_path, "encoder", encode_tokens, *flags)
    assert "has 602 tokens" in endpoint.invoke({"instances": ["in " * 600]}).error


def test_tokenizer_flag_reads_the_configs_beside_it(tmp_path):
    files = make_configs("BertModel") | {"sentence_bert_config.json": {"max_seq_length": 6}}
    flags = ("--tokenizer", write_files(tmp_path / "hub", files) / "tokenizer.json")
    endpoint = create_endpoint(tmp_path, "encoder", encode_tokens, *flags)
    assert endpoint.invoke(np.array(["Ann " * 9])).arrays["last_hidden_state"].shape == (1, 6, 3)


def test_fixed_length_graph_pads_short_text_and_rejects_long_text(tmp_path):
    files, flags = make_sentence_configs(), ("--template", "text")
    endpoint = create_endpoint(tmp_path, "five_tokens", encode_tokens, *flags, files=files)
    vectors = endpoint.invoke(np.array(["Ann"])).arrays["last_hidden_state"]
    assert vectors[0, :, 0].tolist() == [CLS, ANN, SEP, PAD, PAD]
    assert "has 6 tokens; the model's limit is 5" in endpoint.invoke(np.array(["in " * 4])).error


def test_unsupported_architecture_still_allows_the_tensors_template(tmp_path, capsys):
    files = make_configs("BertForMaskedLM")
    assert run_generate(tmp_path, "token_classifier", files=files) == 1
    assert "BertForMaskedLM" in capsys.readouterr().err
    assert run_generate(tmp_path, "token_classifier", "--template", "tensors") == 0


def test_inspect_prints_a_request_that_the_script_accepts(tmp_path, capsys):
    files = make_configs(CLASSIFIER, ["LABEL_0"])
    endpoint = create_endpoint(
        tmp_path, "reranker", lambda input_ids, **_: {"logits": input_ids[:, :1]}, files=files
    )
    for has_script in (False, True):
        if has_script:
            (tmp_path / "code").rename(tmp_path / "model/code")
        capsys.readouterr()
        assert main(["inspect", str(tmp_path / "model"), "--json"]) == 0
        signatures = json.loads(capsys.readouterr().out)["models"]["model"]["signatures"]
        assert endpoint.invoke(signatures["serving_default"]["request"]["json"]).json


def create_span_endpoint(directory, graph, function, files, *flags):
    with use_tokenizers_0():
        endpoint = create_endpoint(directory, graph, function, *flags, files=files)
    assert "tokenizers>=0.23,<1" in (directory / "code/requirements.txt").read_text()
    return endpoint


def create_token_classifier(directory, *flags):
    def tag_tokens(input_ids, attention_mask):
        assert input_ids.shape[1] <= 9
        tags = {"Ann": 1, "Lee": 2, "Oslo": 1, "##berg": 1}
        return {"logits": 50 * np.eye(3)[[tags.get(token, 0) for token in VOCABULARY]][input_ids]}

    files = make_configs("BertForTokenClassification", ["O", "B-X", "I-X"])
    return create_span_endpoint(directory, "token_classifier", tag_tokens, files, *flags)


def list_spans(response):
    rows = response.json["predictions"]
    return [[(span["word"], span["start"], span["end"]) for span in row] for row in rows]


def test_entities_have_character_offsets(tmp_path):
    response = create_token_classifier(tmp_path).invoke(
        {"instances": ["é Ann  Lee in Oslo Ann", ""]}
    )
    assert list_spans(response) == [[("Ann  Lee", 2, 10), ("Oslo", 14, 18), ("Ann", 19, 22)], []]
    entities = response.json["predictions"][0]
    assert {(span["entity_group"], span["score"]) for span in entities} == {("X", 1)}


def test_subwords_are_aggregated_by_default(tmp_path):
    endpoint, body = create_token_classifier(tmp_path), {"instances": ["in Osloberg."]}
    assert list_spans(endpoint.invoke(body)) == [[("Osloberg", 3, 11)]]
    response = endpoint.invoke(body | {"parameters": {"aggregation_strategy": "simple"}})
    assert list_spans(response) == [[("Oslo", 3, 7), ("berg", 7, 11)]]
    assert endpoint.invoke(body | {"parameters": {"aggregation_strategy": "none"}}).status == 400


def test_windows_cover_a_long_text(tmp_path):
    texts = ["in " * count + "Ann Lee" + " in" * 9 + " Osloberg" for count in range(12)]
    expected = [
        [("Ann Lee", 3 * count, 3 * count + 7), ("Osloberg", 3 * count + 35, 3 * count + 43)]
        for count in range(12)
    ]
    assert list_spans(create_token_classifier(tmp_path).invoke({"instances": texts})) == expected


def test_passthrough_columns_stay_aligned_with_windowed_rows(tmp_path):
    endpoint = create_token_classifier(tmp_path, "--keep", "id")
    response = endpoint.invoke(f"id,text\nr1,{'in ' * 30}Ann\nr2,Oslo", "text/csv")
    rows = response.json["predictions"]
    assert [(row["id"], row["entities"][0]["word"]) for row in rows] == [
        ("r1", "Ann"),
        ("r2", "Oslo"),
    ]


@pytest.fixture
def question_endpoint(tmp_path):
    def extract_spans(input_ids, attention_mask):
        assert input_ids.shape[1] <= 16
        start_logits = np.select([input_ids == CLS, input_ids == ANN], [20.0, 40.0])
        end_logits = np.select([input_ids == CLS, input_ids == OSLO], [20.0, 40.0])
        return {"start_logits": start_logits, "end_logits": end_logits}

    files = make_configs("BertForQuestionAnswering", max_position_embeddings=16)
    return create_span_endpoint(tmp_path, "span_extractor", extract_spans, files)


def test_question_answering_finds_the_answer_in_any_window(question_endpoint):
    contexts = ["Lee Ann in Osloberg.", "in " * 40 + "Ann in Oslo"]
    response = question_endpoint.invoke({"question": "Ann?", "context": contexts})
    assert response.json["predictions"] == [
        {"answer": "Ann in Osloberg", "score": pytest.approx(1), "start": 4, "end": 19},
        {"answer": "Ann in Oslo", "score": pytest.approx(1), "start": 120, "end": 131},
    ]


def test_question_answering_applies_parameters(question_endpoint):
    def ask_question(context, **parameters):
        body = {"instances": [{"question": "in", "context": context}], "parameters": parameters}
        return question_endpoint.invoke(body).json["predictions"][0]

    assert [row["answer"] for row in ask_question("Ann Oslo", top_k=2)] == ["Ann Oslo", "Ann"]
    assert ask_question("Ann Oslo", max_answer_len=1)["answer"] == "Ann"
    assert ask_question("Lee")["answer"] == "Lee"
    assert ask_question("Lee", handle_impossible_answer=True)["answer"] == ""
    assert ask_question("")["answer"] == ""


def test_question_that_fills_the_window_is_rejected(question_endpoint):
    response = question_endpoint.invoke({"question": "in " * 5, "context": "Lee " * 20})
    assert response.status == 400 and "leaves 8 tokens of a window of 16" in response.error


def test_request_with_only_invalid_rows_gets_only_error_lines(tmp_path):
    endpoint = create_token_classifier(tmp_path, "--error-lines")
    for body in ['{"text": null}\n{"text": null}', '{"text": null}\n{"text": "Ann"}']:
        response = endpoint.invoke(body, "application/jsonlines", "application/jsonlines")
        assert ["error" in line for line in response.text.splitlines()] == [True, "Ann" not in body]


@pytest.mark.parametrize(
    ("model_type", "is_current", "expected"),
    [("albert", True, True), ("albert", False, False), ("mobilebert", True, False)],
)
def test_only_verified_exports_are_grouped_by_length(tmp_path, model_type, is_current, expected):
    model_hash = hash_model_files(get_graph_directory() / "text_classifier/1") if is_current else ""
    files = make_configs(CLASSIFIER, model_type=model_type)
    files["1/assets.extra/reference.json"] = {"model_hash": model_hash, "task": "text-classifier"}
    assert run_generate(tmp_path, "text_classifier", files=files) == 0
    assert ("group_by_length=True" in (tmp_path / "code/inference.py").read_text()) == expected

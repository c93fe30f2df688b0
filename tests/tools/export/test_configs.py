"""Parsing of Hugging Face configs, and rejection of unsupported ones before any install."""

import json

import pytest

from inference_kit.tools.export import environments, transformers_export
from inference_kit.tools.export.huggingface import image_processor, tasks, tokenizer
from inference_kit.tools.export.huggingface.architectures import parse_encoder_config
from inference_kit.tools.export.huggingface.configs import ModelConfigs
from tests.packaging_support import create_files, run_cli

BERT = {"model_type": "bert", "architectures": ["BertForSequenceClassification"]}
VIT = {"model_type": "vit", "architectures": ["ViTForImageClassification"]}
DEBERTA = {"model_type": "deberta-v2", "max_position_embeddings": 32}
DINOV2 = {"model_type": "dinov2", "architectures": ["Dinov2Model"], "image_size": 518}
LAYERS = {"num_hidden_layers": 2, "num_attention_heads": 4}
ONE_LABEL = {"id2label": {"0": "LABEL_0"}}
TEXT = {"config.json": BERT, "vocab.txt": "a", "model.safetensors": "weights"}
IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}


def write_model(directory, files):
    texts = {name: v if isinstance(v, str) else json.dumps(v) for name, v in files.items() if v}
    return create_files(directory, texts)


def make_modules(*class_names, package="sentence_transformers.models"):
    return [
        {"path": f"{index}_{name}" if index else "", "type": f"{package}.{name}"}
        for index, name in enumerate(class_names)
    ]


@pytest.mark.parametrize(
    ("config", "task", "activation"),
    [
        ({}, "text-classifier", "softmax"),
        ({"problem_type": "multi_label_classification"}, "text-classifier", "sigmoid"),
        ({"problem_type": "regression", **ONE_LABEL}, "text-classifier", "none"),
        (ONE_LABEL, "reranker", "sigmoid"),
        (
            {"sbert_ce_default_activation_function": "torch.nn.Identity", **ONE_LABEL},
            "reranker",
            "none",
        ),
        (
            {"sentence_transformers": {"activation_fn": "torch.nn.Identity"}, **ONE_LABEL},
            "reranker",
            "none",
        ),
        ({"architectures": ["BertForTokenClassification"]}, "token-classifier", "softmax"),
        (
            {"architectures": ["BertForTokenClassification"]}
            | {"problem_type": "multi_label_classification"},
            "token-classifier",
            "softmax",
        ),
        ({"architectures": ["BertForQuestionAnswering"]}, "question-answering", "softmax"),
        (VIT, "image-classifier", "softmax"),
        (DINOV2, "image-embeddings", "softmax"),
    ],
)
def test_task_and_activation_are_detected(tmp_path, config, task, activation):
    configs = ModelConfigs(write_model(tmp_path, {"config.json": BERT | config}))
    assert (tasks.detect_task(configs), tasks.get_activation(configs, task)) == (task, activation)


@pytest.mark.parametrize(
    ("config", "tokenizer_config", "sentence_config", "expected"),
    [
        ({"max_position_embeddings": 512}, {"model_max_length": 512}, {"max_seq_length": 256}, 256),
        ({"max_position_embeddings": 512}, {"model_max_length": 1e30}, None, 512),
        ({"max_position_embeddings": 514, "model_type": "roberta"}, None, None, 512),
        ({"max_position_embeddings": 512}, {"max_len": 128}, None, 128),
        (
            {"max_position_embeddings": 66, "model_type": "roberta", "pad_token_id": 0},
            None,
            None,
            65,
        ),
        (DEBERTA, None, None, 32),
        (DEBERTA | {"position_biased_input": False}, None, None, None),
        (DEBERTA | {"position_biased_input": False}, {"model_max_length": 99}, None, 99),
        ({}, None, None, None),
    ],
)
def test_token_limit_follows_configs(tmp_path, config, tokenizer_config, sentence_config, expected):
    files = {
        "tokenizer_config.json": tokenizer_config,
        "sentence_bert_config.json": sentence_config,
    }
    configs = ModelConfigs(write_model(tmp_path, {"config.json": BERT | config, **files}))
    assert tokenizer.get_max_length(configs) == expected


@pytest.mark.parametrize("name", ["bert", "distilbert", "xlm-roberta"])
def test_sentence_config_is_read_and_exported_under_any_name(tmp_path, name):
    file_name = f"sentence_{name}_config.json"
    files = {"config.json": BERT, file_name: {"max_seq_length": 8, "do_lower_case": True}}
    configs = ModelConfigs(write_model(tmp_path, files))
    assert (tokenizer.get_max_length(configs), tokenizer.is_lowercased(configs)) == (8, True)
    assert tmp_path / file_name in configs.list_files()


def test_sentence_transformers_limits_relative_positions(tmp_path):
    files = {"config.json": DEBERTA | {"position_biased_input": False}}
    assert (
        tokenizer.get_max_length(ModelConfigs(write_model(tmp_path, files)), is_sentence_model=True)
        == 32
    )


@pytest.mark.parametrize(("include_prompt", "expected"), [(True, {"query": "q: "}), (False, {})])
def test_prompts_are_selectable_only_if_pooled(tmp_path, include_prompt, expected):
    files = {
        "modules.json": make_modules("Transformer", "Pooling"),
        "1_Pooling/config.json": {"include_prompt": include_prompt},
        "config_sentence_transformers.json": {"prompts": {"query": "q: "}},
    }
    assert tokenizer.get_prompts(ModelConfigs(write_model(tmp_path, files))) == expected


@pytest.mark.parametrize(
    ("config", "is_direct"),
    [
        (BERT | LAYERS, True),
        (DINOV2 | LAYERS | {"hidden_act": "silu"}, True),
        ({"model_type": "distilbert", "n_layers": 2, "n_heads": 4, "activation": "relu"}, True),
        ({"model_type": "distilbert", "n_layers": 2, "n_heads": 4, "activation": "mish"}, False),
        (BERT | LAYERS | {"hidden_act": "quick_gelu"}, False),
        (BERT | LAYERS | {"add_cross_attention": True}, False),
        (BERT, False),
        (DEBERTA | LAYERS, False),
    ],
)
def test_unimplemented_config_values_select_the_tracing_exporter(config, is_direct):
    assert (parse_encoder_config(config) is not None) == is_direct


@pytest.mark.parametrize(
    ("name", "tokenizer_config"),
    [
        ("model", None),
        ("model", {"model_max_length": 8}),
        ("assets.extra", {"do_lower_case": True}),
    ],
)
def test_tokenizer_json_without_overrides_is_copied(tmp_path, name, tokenizer_config):
    files = {"tokenizer.json": "{}", "tokenizer_config.json": tokenizer_config}
    configs = ModelConfigs(write_model(tmp_path / name, files))
    assert transformers_export.build_tokenizer_json(configs, pytest.fail) == b"{}"


@pytest.mark.parametrize(
    ("processor", "expected"),
    [
        (  # microsoft/resnet-50
            {"feature_extractor_type": "ConvNextFeatureExtractor", "size": 224, "crop_pct": 0.875}
            | IMAGENET,
            {"interpolation": "bicubic", "resize_to": 256, "image_size": (224, 224)}
            | {"pixels": "0-1", "mean": IMAGENET["image_mean"], "std": IMAGENET["image_std"]},
        ),
        (
            {"image_processor_type": "ConvNextImageProcessorFast", "do_normalize": False},
            {"pixels": "0-1", "interpolation": "bicubic", "image_size": (384, 384)},
        ),
        (
            {"size": {"height": 32, "width": 48}, "rescale_factor": 0.25, "resample": 1},
            {"pixels": "0-255", "mean": 2, "std": 2}
            | {"interpolation": "lanczos", "image_size": (32, 48)},
        ),
        (  # facebook/dinov2-small
            {"image_processor_type": "BitImageProcessor", "size": {"shortest_edge": 256}}
            | IMAGENET,
            {"interpolation": "bicubic", "resize_to": 256, "image_size": (224, 224)}
            | {"pixels": "0-1", "mean": IMAGENET["image_mean"], "std": IMAGENET["image_std"]},
        ),
        (
            {"image_processor_type": "DeiTImageProcessor"},
            {"pixels": "0-1", "mean": 0.5, "std": 0.5, "interpolation": "bicubic"}
            | {"resize_to": (256, 256), "image_size": (224, 224)},
        ),
    ],
)
def test_image_processor_is_translated_to_options(tmp_path, processor, expected):
    files = {"config.json": VIT, "preprocessor_config.json": processor}
    assert (
        image_processor.get_handler_options(ModelConfigs(write_model(tmp_path, files))) == expected
    )


def make_image_files(**processor):
    return {"config.json": VIT, "preprocessor_config.json": processor}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"config.json": BERT | {"architectures": ["BertForMaskedLM"]}}, "BertForMaskedLM"),
        ({"config.json": BERT | {"architectures": ["BertForMaskedLM"]}}, "SentenceTransformer("),
        ({"config.json": DINOV2 | LAYERS | {"use_swiglu_ffn": True}}, "use_swiglu_ffn"),
        ({"config.json": DINOV2 | {"architectures": ["SwinModel"]}}, "architecture 'SwinModel'"),
        (
            {"config.json": {"model_type": "bart", "architectures": ["BartForQuestionAnswering"]}},
            "model_type 'bart'",
        ),
        *(
            (
                {"config.json": {"model_type": model_type, "architectures": [name]}},
                "other-models.md",
            )
            for model_type, name in [
                ("whisper", "WhisperForConditionalGeneration"),
                ("detr", "DetrForObjectDetection"),
                ("wav2vec2", "Wav2Vec2ForCTC"),
                ("wav2vec2", "Wav2Vec2Model"),
            ]
        ),
        ({"config.json": {"pretrained_cfg": {}}}, "other-models.md"),
        ({"config.json": {"architecture": "resnet18", "pretrained_cfg": {}}}, "timm"),
        ({"config.json": {"module": "keras_hub.src.models.bert"}}, "KerasHub"),
        ({"config.json": None, "adapter_config.json": {"peft_type": "LORA"}}, "merge_and_unload"),
        ({"config.json": None, "snapshots/4f2/config.json": BERT}, "snapshots/4f2 is a Hugging"),
        ({"config.json": BERT | {"model_type": "modernbert"}}, "modernbert"),
        ({"config.json": BERT | {"auto_map": {"AutoModel": "own.Model"}}}, "custom code"),
        ({"config.json": BERT | {"position_embedding_type": "alibi"}}, "alibi"),
        ({"config.json": BERT | {"quantization_config": {"bits": 4}}}, "quantization_config"),
        ({"config.json": BERT | {"id2label": {"1": "a", "2": "b"}}}, "id2label"),
        ({"config.json": '{"model_type": "bert",'}, "not valid JSON"),
        ({"vocab.txt": None}, "no tokenizer.json"),
        ({"model.safetensors": None}, "no model.safetensors"),
        ({"model.safetensors": "version https://git-lfs.github.com/spec/v1"}, "git lfs pull"),
        ({"modules.json": make_modules("Transformer", "CNN", "Pooling")}, "CNN"),
        (
            {"modules.json": make_modules("Transformer") + make_modules("Own", package="own")},
            "own.Own",
        ),
        (
            {"modules.json": make_modules("Transformer", "Pooling")}
            | {"1_Pooling/config.json": {"pooling_mode": "median"}},
            "median",
        ),
        ({"config_sentence_transformers.json": {"model_type": "SparseEncoder"}}, "SparseEncoder"),
        (
            {"config.json": BERT | ONE_LABEL, "sentence_bert_config.json": {"do_lower_case": True}},
            "do_lower_case in a cross-encoder",
        ),
        (make_image_files(), "no preprocessor_config.json"),
        (
            make_image_files(image_processor_type="PoolFormerImageProcessor"),
            "PoolFormerImageProcessor",
        ),
        (make_image_files(size={"shortest_edge": 224}), "shortest_edge"),
        (make_image_files(size=200, do_center_crop=True, crop_size=224), "crop_size 224"),
        (make_image_files(do_pad=True), "do_pad"),
    ],
)
def test_unsupported_setting_is_rejected_by_name(tmp_path, capsys, monkeypatch, files, expected):
    monkeypatch.setattr(
        environments, "ensure_environment", lambda *_: pytest.fail("an environment was requested")
    )
    model = write_model(tmp_path / "model", TEXT | files)
    assert run_cli("package", model, "-o", tmp_path / "model.tar.gz") == 1
    assert expected in capsys.readouterr().err

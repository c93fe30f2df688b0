"""Detects a model's task and output activation, and validates that it can be exported."""

from collections.abc import Iterable

from inference_kit.errors import UsageError, format_names, format_value
from inference_kit.tools.export.huggingface import tokenizer
from inference_kit.tools.export.huggingface.architectures import parse_encoder_config
from inference_kit.tools.export.huggingface.configs import (
    MODEL_CONFIG,
    SENTENCE_TRANSFORMERS_CONFIG,
    TOKENIZER_CONFIG,
    ModelConfigs,
    make_unsupported_error,
)

# Each task name is also a template name.
TEXT_CLASSIFIER = "text-classifier"
TOKEN_CLASSIFIER = "token-classifier"
QUESTION_ANSWERING = "question-answering"
EMBEDDINGS = "embeddings"
RERANKER = "reranker"
IMAGE_CLASSIFIER = "image-classifier"
IMAGE_EMBEDDINGS = "image-embeddings"
IMAGE_TASKS = (IMAGE_CLASSIFIER, IMAGE_EMBEDDINGS)
EMBEDDING_TASKS = (EMBEDDINGS, IMAGE_EMBEDDINGS)
PER_TOKEN_TASKS = (TOKEN_CLASSIFIER, QUESTION_ANSWERING)

AUTO_CLASSES = {
    TEXT_CLASSIFIER: "AutoModelForSequenceClassification",
    TOKEN_CLASSIFIER: "AutoModelForTokenClassification",
    QUESTION_ANSWERING: "AutoModelForQuestionAnswering",
    EMBEDDINGS: "AutoModel",
    RERANKER: "AutoModelForSequenceClassification",
    IMAGE_CLASSIFIER: "AutoModelForImageClassification",
    IMAGE_EMBEDDINGS: "AutoModel",
}
# The tests compare the export of each of these model types with PyTorch.
TEXT_TYPES = (
    *("albert", "bart", "bert", "camembert", "deberta", "deberta-v2", "distilbert", "electra"),
    *("mobilebert", "mpnet", "rembert", "roberta", "roberta-prelayernorm", "roformer"),
    "xlm-roberta",
)
IMAGE_TYPES = (
    *("convnext", "convnextv2", "cvt", "deit", "dinov2", "regnet", "resnet", "segformer"),
    *("swin", "vit"),
)
_TASK_BY_CLASS_SUFFIX = {
    "ForSequenceClassification": TEXT_CLASSIFIER,
    "ForTokenClassification": TOKEN_CLASSIFIER,
    "ForQuestionAnswering": QUESTION_ANSWERING,
    "ForImageClassification": IMAGE_CLASSIFIER,
    "Model": EMBEDDINGS,
}


def detect_task(configs: ModelConfigs) -> str:
    if not configs.model:
        raise UsageError(
            f"{configs.model_directory} has no {MODEL_CONFIG}. Download or save it again."
        )
    wrapper = configs.read_config(SENTENCE_TRANSFORMERS_CONFIG).get(
        "model_type", "SentenceTransformer"
    )
    if wrapper not in ("SentenceTransformer", "CrossEncoder"):
        raise make_unsupported_error(
            configs.get_path(SENTENCE_TRANSFORMERS_CONFIG), f"a {format_value(wrapper)}"
        )
    if configs.modules and wrapper == "SentenceTransformer":
        return EMBEDDINGS
    task = _get_architecture_task(configs)
    if len(configs.modules) > 1:
        raise make_unsupported_error(
            configs.directory, f"the module {configs.modules[1][0]} in a cross-encoder"
        )
    if task == TEXT_CLASSIFIER and len(configs.labels) == 1:
        is_cross_encoder = wrapper == "CrossEncoder" or _get_reranker_activation(configs)
        if is_cross_encoder or not configs.model.get("problem_type"):
            if tokenizer.get_default_prompt(configs) or tokenizer.is_lowercased(configs):
                raise make_unsupported_error(
                    configs.directory, "a prompt or do_lower_case in a cross-encoder"
                )
            return RERANKER
    return task


def _get_architecture_task(configs: ModelConfigs) -> str:
    class_name = configs.architecture
    if class_name in ("DeiTModel", "Dinov2Model", "ViTModel"):
        return IMAGE_EMBEDDINGS
    is_image_model = configs.model.get("model_type") in IMAGE_TYPES or "image_size" in configs.model
    for suffix, task in _TASK_BY_CLASS_SUFFIX.items():
        if class_name.endswith(suffix) and not (task == EMBEDDINGS and is_image_model):
            return task
    hint = f"The supported tasks are {', '.join(AUTO_CLASSES)}."
    if class_name.endswith(("ForMaskedLM", "ForPreTraining")) and not is_image_model:
        hint += " For embeddings, pass the output of SentenceTransformer(MODEL).save(DIRECTORY)."
    raise make_unsupported_error(
        configs.get_path(MODEL_CONFIG), f"the architecture {format_value(class_name)}", hint
    )


def get_activation(configs: ModelConfigs, task: str) -> str:
    """Return the function that the task's pipeline applies to logits: softmax, sigmoid or none."""
    if task in PER_TOKEN_TASKS:  # these pipelines ignore problem_type
        return "softmax"
    if task == RERANKER:
        class_path = _get_reranker_activation(configs) or "Sigmoid"
        if name := {"Identity": "none", "Sigmoid": "sigmoid"}.get(class_path.rpartition(".")[2]):
            return name
        raise make_unsupported_error(
            configs.directory, f"the activation {format_value(class_path)}"
        )
    problem_type = configs.model.get("problem_type")
    if problem_type == "regression":
        return "none"
    is_multi_label = problem_type == "multi_label_classification"
    return "sigmoid" if is_multi_label or len(configs.labels) == 1 else "softmax"


def get_output_names(task: str) -> tuple[str, ...]:
    if task == QUESTION_ANSWERING:
        return "start_logits", "end_logits"
    return ("embeddings",) if task in EMBEDDING_TASKS else ("logits",)


def validate_model_config(configs: ModelConfigs, task: str) -> None:
    """Reject a model that neither exporter would compute as PyTorch does."""
    path, config = configs.get_path(MODEL_CONFIG), configs.model
    for name in (MODEL_CONFIG, TOKENIZER_CONFIG, "preprocessor_config.json"):
        if configs.read_config(name).get("auto_map"):
            raise make_unsupported_error(configs.get_path(name), "custom code (auto_map)")
    model_type = config.get("model_type")
    supported_types: tuple[str, ...] = IMAGE_TYPES if task in IMAGE_TASKS else TEXT_TYPES
    if task in PER_TOKEN_TASKS:  # TensorFlow's BART has no per-token head
        supported_types = tuple(name for name in supported_types if name != "bart")
    if model_type not in supported_types:
        description = (
            f"{format_value(configs.architecture)} of model_type {format_value(model_type)}"
        )
        hint = f"For {task}, the supported types are {', '.join(supported_types)}."
        raise make_unsupported_error(path, description, hint)
    for key in ("quantization_config", "is_decoder", "pruned_heads"):
        if config.get(key):
            raise make_unsupported_error(path, key)
    if (position_type := config.get("position_embedding_type")) not in ("absolute", None):
        raise make_unsupported_error(path, f"position_embedding_type {format_value(position_type)}")
    has_tracing_exporter = model_type != "dinov2" and task != IMAGE_EMBEDDINGS
    if not (has_tracing_exporter or parse_encoder_config(config)):
        keys = ("hidden_act", "use_swiglu_ffn", "is_causal")
        raise make_unsupported_error(
            path, ", ".join(f"{k} {format_value(config[k])}" for k in keys if k in config)
        )


def validate_weights(configs: ModelConfigs, missing_names: Iterable[str]) -> None:
    """Reject missing weights, which Transformers would initialize randomly."""
    # Embeddings do not use the model's pooler or mask token, which many checkpoints omit.
    unused = ("pooler", "mask_token") if detect_task(configs) in EMBEDDING_TASKS else ()
    if names := sorted(name for name in missing_names if not any(part in name for part in unused)):
        raise UsageError(
            f"The checkpoint lacks weights that {configs.architecture} requires, and they would be "
            f"random: {format_names(names[:5])}. Save the trained model again."
        )


def _get_reranker_activation(configs: ModelConfigs) -> str | None:
    """Return a cross-encoder's activation class. Its config key depends on the library version."""
    return (
        configs.read_config(SENTENCE_TRANSFORMERS_CONFIG).get("activation_fn")
        or (configs.model.get("sentence_transformers") or {}).get("activation_fn")
        or configs.model.get("sbert_ce_default_activation_function")
    )

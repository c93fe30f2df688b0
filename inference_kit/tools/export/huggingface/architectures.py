"""The encoder architectures whose graph the kit builds directly, and how they differ."""

from dataclasses import dataclass, replace
from typing import Any

# Values of hidden_act, mapped to the activation names of programs/layers.py.
_ACTIVATIONS = {
    **dict.fromkeys(("gelu", "gelu_python"), "GELU"),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "TanhGELU"),
    **dict.fromkeys(("silu", "swish"), "SiLU"),
    "relu": "ReLU",
}
_DISTILBERT_CONFIG_KEYS = {
    "num_hidden_layers": "n_layers",
    "num_attention_heads": "n_heads",
    "hidden_act": "activation",
}
_UNIMPLEMENTED_CONFIG_KEYS = ("add_cross_attention", "is_causal", "use_swiglu_ffn")


@dataclass(frozen=True)
class Architecture:
    """Checkpoint weight names and structural options. The defaults describe BERT."""

    prefix: str  # of the encoder's weight names in a checkpoint that also has a head
    layer: str = "encoder.layer.{}."
    query_key_value: str = "attention.self.{}"
    projections: tuple[str, str, str] = ("query", "key", "value")
    attention_output: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    intermediate: str = "intermediate.dense"
    output: str = "output.dense"
    output_norm: str = "output.LayerNorm"
    # The classification head, as (dense layer, activation) pairs.
    classifier: tuple[tuple[str, str], ...] = (("pooler.dense", "Tanh"), ("classifier", "Identity"))
    default_epsilon: float = 1e-12
    has_token_types: bool = True
    has_offset_positions: bool = False  # position IDs count the tokens that are not padding
    has_relative_bias: bool = False
    is_pre_norm: bool = False  # LayerNorm precedes each sublayer, and follows the last layer
    has_layer_scale: bool = False
    resizes_positions: bool = False  # position embeddings are interpolated to the image size
    classifies_patch_mean: bool = False  # the head reads the first token and the others' mean
    prefix_tokens: tuple[str, ...] = ()  # learned tokens before an image's patches


@dataclass(frozen=True)
class EncoderConfig:
    architecture: Architecture
    layer_count: int
    head_count: int
    activation: str
    epsilon: float


def _make_two_layer_head(activation: str) -> tuple[tuple[str, str], ...]:
    return ("classifier.dense", activation), ("classifier.out_proj", "Identity")


_ROBERTA = Architecture(
    "roberta", classifier=_make_two_layer_head("Tanh"), has_offset_positions=True
)
_VIT = Architecture(
    "vit",
    query_key_value="attention.attention.{}",
    attention_norm="layernorm_before",
    output_norm="layernorm_after",
    classifier=(("classifier", "Identity"),),
    is_pre_norm=True,
    prefix_tokens=("cls_token",),
)
ARCHITECTURES = {
    "bert": Architecture("bert"),
    "camembert": _ROBERTA,
    "distilbert": Architecture(
        "distilbert",
        layer="transformer.layer.{}.",
        query_key_value="attention.{}_lin",
        projections=("q", "k", "v"),
        attention_output="attention.out_lin",
        attention_norm="sa_layer_norm",
        intermediate="ffn.lin1",
        output="ffn.lin2",
        output_norm="output_layer_norm",
        classifier=(("pre_classifier", "ReLU"), ("classifier", "Identity")),
        has_token_types=False,
    ),
    "electra": Architecture("electra", classifier=_make_two_layer_head("GELU")),
    "mpnet": replace(
        _ROBERTA,
        prefix="mpnet",
        query_key_value="attention.attn.{}",
        projections=("q", "k", "v"),
        attention_output="attention.attn.o",
        attention_norm="attention.LayerNorm",
        has_token_types=False,
        has_relative_bias=True,
    ),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "deit": replace(_VIT, prefix="deit", prefix_tokens=("cls_token", "distillation_token")),
    "dinov2": replace(
        _VIT,
        prefix="dinov2",
        attention_norm="norm1",
        intermediate="mlp.fc1",
        output="mlp.fc2",
        output_norm="norm2",
        default_epsilon=1e-6,
        has_layer_scale=True,
        resizes_positions=True,
        classifies_patch_mean=True,
    ),
    "vit": _VIT,
}


def parse_encoder_config(config: dict[str, Any]) -> EncoderConfig | None:
    """Parse config.json. Return None if the encoder does not implement one of its values."""
    model_type = config.get("model_type", "")
    if model_type == "distilbert":  # it has its own key names, and ignores layer_norm_eps
        config = {key: config.get(alias) for key, alias in _DISTILBERT_CONFIG_KEYS.items()}
    architecture = ARCHITECTURES.get(model_type)
    layer_count, head_count = config.get("num_hidden_layers"), config.get("num_attention_heads")
    activation = _ACTIVATIONS.get(config.get("hidden_act") or "gelu")
    if not (architecture and layer_count and head_count and activation):
        return None
    if any(map(config.get, _UNIMPLEMENTED_CONFIG_KEYS)):
        return None
    epsilon = config.get("layer_norm_eps", architecture.default_epsilon)
    return EncoderConfig(architecture, layer_count, head_count, activation, epsilon)

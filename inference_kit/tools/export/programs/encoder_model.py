"""Builds a SavedModel from config.json and a checkpoint: embeddings, encoder and task head."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from inference_kit.tfs.saved_model.records import TokenLayout, write_independence_record
from inference_kit.tools.export.huggingface import pooling, tasks
from inference_kit.tools.export.huggingface.architectures import Architecture, parse_encoder_config
from inference_kit.tools.export.huggingface.configs import ModelConfigs
from inference_kit.tools.export.huggingface.tokenizer import get_padding_position
from inference_kit.tools.export.programs import graphs, pooling_graph
from inference_kit.tools.export.programs.checkpoints import load_safetensors
from inference_kit.tools.export.programs.encoder import Encoder, Packing
from inference_kit.tools.export.programs.graphs import Tensors
from inference_kit.tools.export.programs.layers import Layers

_TOLERANCE = 1e-4
_TOKEN_INPUTS = ("attention_mask", "input_ids", "token_type_ids")
_BICUBIC_COEFFICIENT = -0.75  # PyTorch's; tf.image.resize uses -0.5


def export_model(source_directory: str, tensors_path: str, output_directory: str) -> None:
    """Write the SavedModel, and compare it with the PyTorch tensors in `tensors_path`."""
    configs = ModelConfigs(Path(source_directory))
    inputs, expected = graphs.load_reference_tensors(tensors_path)
    specs = graphs.infer_input_specs(inputs)
    save_model(configs, load_safetensors(configs.model_directory), specs, output_directory)
    graphs.verify_export(output_directory, inputs, expected, configs.architecture, _TOLERANCE)


def save_model(
    configs: ModelConfigs,
    weights: Mapping[str, Any],
    specs: Mapping[str, Any],
    output_directory: str,
) -> None:
    """Write the SavedModel and its independence record. `specs` is as for `graphs.save`."""
    config, task = parse_encoder_config(configs.model), tasks.detect_task(configs)
    assert config is not None
    architecture = config.architecture
    weights = {_normalize_name(name, architecture): array for name, array in weights.items()}
    layers = Layers(weights, config.epsilon)

    def call_model(inputs: Tensors) -> Tensors:
        if task in tasks.IMAGE_TASKS:
            packing, states = _embed_image(inputs["pixel_values"], layers, architecture)
        else:
            packing, states = _embed_text(inputs, layers, architecture, configs.model)
        return _apply_head(Encoder(config, layers, packing), states, task, configs)

    graphs.save_signature(call_model, specs, output_directory, autograph=False)
    layout = TokenLayout(
        tuple(name for name in _TOKEN_INPUTS if name in specs),
        tasks.get_output_names(task) if task in tasks.PER_TOKEN_TASKS else (),
    )
    write_independence_record(Path(output_directory), {graphs.SIGNATURE: layout})


def _normalize_name(name: str, architecture: Architecture) -> str:
    """Remove the model prefix from a weight name, and replace legacy LayerNorm names."""
    name = re.sub(r"LayerNorm\.gamma$", "LayerNorm.weight", name)
    name = re.sub(r"LayerNorm\.beta$", "LayerNorm.bias", name)
    return name.removeprefix(f"{architecture.prefix}.")


def _embed_text(
    inputs: Tensors, layers: Layers, architecture: Architecture, config: dict[str, Any]
) -> tuple[Packing, Any]:
    input_ids = inputs["input_ids"]
    packing = Packing(tf.not_equal(inputs["attention_mask"], 0))
    positions = packing.columns
    if architecture.has_offset_positions:
        padding_position = get_padding_position(config)
        is_token = tf.cast(tf.not_equal(input_ids, padding_position), tf.int32)
        positions = packing.pack_tokens(tf.cumsum(is_token, 1) * is_token) + padding_position
    states = layers.apply_embedding(packing.pack_tokens(input_ids), "embeddings.word_embeddings")
    if architecture.has_token_types:
        has_input = "token_type_ids" in inputs
        token_types = packing.pack_tokens(inputs["token_type_ids"]) if has_input else [0]
        states += layers.apply_embedding(token_types, "embeddings.token_type_embeddings")
    states += layers.apply_embedding(positions, "embeddings.position_embeddings")
    states = layers.apply_layer_norm(states, "embeddings.LayerNorm")
    if "embeddings_project.weight" in layers.weights:  # ELECTRA with a smaller embedding_size
        states = layers.apply_dense(states, "embeddings_project")
    return packing, states


def _embed_image(pixels: Any, layers: Layers, architecture: Architecture) -> tuple[Packing, Any]:
    projection = "embeddings.patch_embeddings.projection"
    kernel = layers.get_weight(f"{projection}.weight").transpose(2, 3, 1, 0)
    patches = tf.nn.conv2d(pixels, kernel, kernel.shape[:2], "VALID")
    patches = tf.nn.bias_add(patches, layers.get_weight(f"{projection}.bias"))
    _, height, width, size = patches.shape
    tokens = [layers.get_weight(f"embeddings.{name}") for name in architecture.prefix_tokens]
    prefix = tf.tile(np.concatenate(tokens, 1), [tf.shape(pixels)[0], 1, 1])
    states = tf.concat([prefix, tf.reshape(patches, [-1, height * width, size])], 1)
    positions = layers.get_weight("embeddings.position_embeddings")[0]
    if architecture.resizes_positions:
        positions = _resize_positions(positions, height, width)
    return Packing(tf.ones(tf.shape(states)[:2], tf.bool)), tf.reshape(
        states + positions, [-1, size]
    )


def _resize_positions(positions: Any, height: int, width: int) -> Any:
    """Resize the square grid of position embeddings that follows the class token's."""
    side = math.isqrt(len(positions) - 1)
    row_weights, column_weights = (_compute_bicubic_weights(side, n) for n in (height, width))
    grid = positions[1:].reshape(side, side, -1)
    grid = np.einsum("yi,xj,ijc->yxc", row_weights, column_weights, grid, optimize=True)
    return np.concatenate([positions[:1], grid.reshape(height * width, -1)], dtype=np.float32)


def _compute_bicubic_weights(input_size: int, output_size: int) -> Any:
    """Return the [output_size, input_size] matrix of PyTorch's bicubic interpolation."""
    centers = (np.arange(output_size)[:, None] + 0.5) * input_size / output_size - 0.5
    taps = np.floor(centers).astype(int) + np.arange(-1, 3)
    distances, coefficient = np.abs(centers - taps), _BICUBIC_COEFFICIENT
    inner = np.polyval([coefficient + 2, -coefficient - 3, 0, 1], distances)
    outer = coefficient * np.polyval([1, -5, 8, -4], distances)
    one_hot = np.eye(input_size)[taps.clip(0, input_size - 1)]
    return np.einsum("ot,oti->oi", np.where(distances <= 1, inner, outer), one_hot)


def _apply_head(encoder: Encoder, states: Any, task: str, configs: ModelConfigs) -> Tensors:
    layers, packing, architecture = encoder.layers, encoder.packing, encoder.config.architecture
    if task == tasks.EMBEDDINGS:
        settings = pooling.read_pooling(configs)
        if settings.modes == ("cls",):
            vectors = encoder.encode_tokens(states, pooling_graph.find_first_columns(packing.mask))
        else:
            tokens = packing.unpack_tokens(encoder.encode_tokens(states))
            parts = [
                pooling_graph.pool_tokens(mode, tokens, packing.mask) for mode in settings.modes
            ]
            vectors = tf.concat(parts, -1)
        return {"embeddings": pooling_graph.transform_pooled(vectors, settings)}
    if task in tasks.PER_TOKEN_TASKS:
        name = "classifier" if task == tasks.TOKEN_CLASSIFIER else "qa_outputs"
        logits = packing.unpack_tokens(layers.apply_dense(encoder.encode_tokens(states), name))
        if task == tasks.TOKEN_CLASSIFIER:
            return {"logits": logits}
        return {"start_logits": logits[:, :, 0], "end_logits": logits[:, :, 1]}
    if task == tasks.IMAGE_CLASSIFIER and architecture.classifies_patch_mean:
        tokens = packing.unpack_tokens(encoder.encode_tokens(states))
        vectors = tf.concat([tokens[:, 0], tf.reduce_mean(tokens[:, 1:], 1)], 1)
    else:
        vectors = encoder.encode_tokens(states, tf.zeros(tf.shape(packing.mask)[:1], tf.int32))
    if task == tasks.IMAGE_EMBEDDINGS:
        return {"embeddings": vectors}
    for name, activation in architecture.classifier:
        vectors = layers.apply_dense(vectors, name, activation=activation)
    return {"logits": vectors}

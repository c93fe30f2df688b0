"""Exports a Hugging Face model by tracing its TensorFlow class from Transformers 4."""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from inference_kit.tools.export.huggingface import pooling, tasks
from inference_kit.tools.export.huggingface.configs import ModelConfigs
from inference_kit.tools.export.programs import graphs
from inference_kit.tools.export.programs.checkpoints import load_safetensors
from inference_kit.tools.export.programs.pooling_graph import pool_tokens, transform_pooled


def export_model(source_directory: str, tensors_path: str, output_directory: str) -> None:
    """Write the SavedModel, and compare it with the PyTorch tensors in `tensors_path`."""
    graphs.disable_xla()
    configs = ModelConfigs(Path(source_directory))
    task = tasks.detect_task(configs)
    model = load_model(configs, task)
    if configs.model["model_type"] == "mpnet":
        _precompute_mpnet_buckets(model.mpnet.encoder)
    elif configs.model["model_type"] == "deberta-v2":
        sys.modules[type(model).__module__].__dict__["make_log_bucket_position"] = (
            _get_deberta_buckets
        )
    sample_inputs, expected = graphs.load_reference_tensors(tensors_path)

    def compute_outputs(inputs: graphs.Tensors) -> graphs.Tensors:
        outputs = _call_model(model, inputs, task, configs)
        if task == tasks.QUESTION_ANSWERING:
            return {name: tf.ensure_shape(outputs[name], [None, None]) for name in expected}
        return {
            name: tf.ensure_shape(outputs[name], [*[None] * (array.ndim - 1), array.shape[-1]])
            for name, array in expected.items()
        }

    graphs.save_signature(
        compute_outputs, graphs.infer_input_specs(sample_inputs), output_directory
    )
    graphs.verify_export(output_directory, sample_inputs, expected, configs.architecture)


def _call_model(model: Any, inputs: graphs.Tensors, task: str, configs: ModelConfigs) -> Any:
    options = {"training": False, "return_dict": True}
    if task == tasks.IMAGE_CLASSIFIER:
        # The model transposes back to channels-last, and TF Serving removes both transposes.
        return model(pixel_values=tf.transpose(inputs["pixel_values"], [0, 3, 1, 2]), **options)
    mask = tf.not_equal(inputs["attention_mask"], 0)
    if configs.model["model_type"] == "mobilebert":
        # Its trigram embedding reads the next position, which must be 0 after the last token.
        inputs = dict(inputs)
        embeddings = tf.gather(model.get_input_embeddings().weight, inputs.pop("input_ids"))
        inputs |= {"input_ids": None, "inputs_embeds": tf.where(mask[:, :, None], embeddings, 0.0)}
    if task == tasks.EMBEDDINGS:
        tokens, settings = (
            model(**inputs, **options).last_hidden_state,
            pooling.read_pooling(configs),
        )
        vectors = tf.concat([pool_tokens(mode, tokens, mask) for mode in settings.modes], -1)
        return {"embeddings": transform_pooled(vectors, settings)}
    if configs.model["model_type"] == "bart":
        # BART's own head fails if the rows have different numbers of separator tokens.
        tokens = model.model(**inputs, **options).last_hidden_state
        return {"logits": model.classification_head(pool_tokens("lasttoken", tokens, mask))}
    return model(**inputs, **options)


def load_model(configs: ModelConfigs, task: str) -> Any:
    """Load PyTorch safetensors into the TensorFlow model, which from_pretrained cannot do."""
    import transformers
    from transformers.modeling_tf_pytorch_utils import load_pytorch_state_dict_in_tf2_model

    config = transformers.AutoConfig.from_pretrained(
        configs.model_directory, trust_remote_code=False
    )
    config.update({"use_cache": False, "output_attentions": False, "output_hidden_states": False})
    if task == tasks.IMAGE_CLASSIFIER and not hasattr(config, "image_size"):
        config.image_size = 224  # of the dummy input that the TensorFlow classes require
    model = getattr(transformers, f"TF{tasks.AUTO_CLASSES[task]}").from_config(config)
    model.build_in_name_scope()
    weights = load_safetensors(configs.model_directory)
    _, loading_info = load_pytorch_state_dict_in_tf2_model(
        model, weights, tf_inputs=False, allow_missing_keys=True, output_loading_info=True
    )
    # Swin computes relative_position_index instead of loading it.
    missing_names = [n for n in loading_info["missing_keys"] if "relative_position_index" not in n]
    tasks.validate_weights(configs, missing_names)
    return model


def _get_deberta_buckets(distances: Any, bucket_count: int, max_position: int) -> Any:
    """Look up DeBERTa's position buckets, which TensorFlow rounds unlike PyTorch at boundaries."""
    max_distance, half = 2 * max_position, bucket_count // 2  # the model clamps greater buckets
    magnitudes = np.arange(max_distance + 1, dtype=np.float32)
    ratios = np.log(magnitudes.clip(min=1) / half) / np.log(np.float32((max_position - 1) / half))
    table = np.where(magnitudes <= half, magnitudes, np.ceil(ratios * (half - 1)) + half)
    indices = tf.minimum(tf.abs(distances), max_distance)
    return tf.gather(table.astype(np.int32), indices) * tf.cast(tf.sign(distances), tf.int32)


def _precompute_mpnet_buckets(encoder: Any) -> None:
    """Replace MPNet's bucket formula, for which Grappler changes the result at distance 64."""
    max_distance = 128  # all greater distances share its bucket
    distances = tf.range(-max_distance, max_distance + 1)
    table = encoder._relative_position_bucket(distances, encoder.relative_attention_num_buckets)
    encoder._relative_position_bucket = lambda distance, **_: tf.gather(
        table, tf.clip_by_value(distance, -max_distance, max_distance) + max_distance
    )

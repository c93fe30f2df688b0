"""Sentence Transformers' pooling and its following modules, as graph operations.

Pooling in the graph means that TF Serving returns one vector for each text, not for each token.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from inference_kit.tools.export.huggingface.pooling import Pooling
from inference_kit.tools.export.programs.checkpoints import load_safetensors
from inference_kit.tools.export.programs.layers import ACTIVATIONS


def find_first_columns(mask: Any) -> Any:
    """Return the first column at which each row of `mask` is true, or 0 if there is none."""
    leading_counts = tf.reduce_sum(1 - tf.sign(tf.cumsum(tf.cast(mask, tf.int32), 1)), 1)
    return tf.where(tf.reduce_any(mask, 1), leading_counts, 0)


def pool_tokens(mode: str, tokens: Any, mask: Any) -> Any:
    """Reduce `tokens` [row_count, length, size] over the positions at which `mask` is true."""
    first_columns, columns = find_first_columns(mask), tf.range(tf.shape(mask)[1])
    if mode == "cls":
        return tf.gather(tokens, first_columns, batch_dims=1)
    if mode == "lasttoken":
        return tf.gather(tokens, tf.reduce_max(tf.where(mask, columns, 0), 1), batch_dims=1)
    if mode == "max":
        maxima = tf.reduce_max(tf.where(mask[:, :, None], tokens, tokens.dtype.min), 1)
        return tf.where(tf.reduce_any(mask, 1, keepdims=True), maxima, 0.0)
    weights = columns - first_columns[:, None] + 1 if mode == "weightedmean" else 1
    weights = tf.cast(tf.where(mask, weights, 0), tokens.dtype)[:, :, None]
    total = tf.maximum(tf.reduce_sum(weights, 1), 1e-9)
    divisor = tf.sqrt(total) if mode == "mean_sqrt_len_tokens" else total
    return tf.reduce_sum(tokens * weights, 1) / divisor


def transform_pooled(vectors: Any, pooling: Pooling) -> Any:
    """Apply the Dense and Normalize modules and truncate_dim."""
    for dense in pooling.dense:
        weights = load_safetensors(dense.directory)
        vectors = vectors @ weights["linear.weight"].T.astype(np.float32)
        vectors = ACTIVATIONS[dense.activation](vectors + np.float32(weights.get("linear.bias", 0)))
    if pooling.normalize:
        vectors = tf.math.l2_normalize(vectors, -1, epsilon=1e-24)
    return vectors[:, : pooling.dimensions] if pooling.dimensions else vectors

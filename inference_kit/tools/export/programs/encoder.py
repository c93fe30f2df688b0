"""A transformer encoder on packed tokens.

Hidden states have shape [token_count, hidden_size] and contain no padding. Only attention gathers
them into [row_count, head_count, length, head_size].
"""

from typing import Any

import numpy as np
import tensorflow as tf

from inference_kit.tools.export.huggingface.architectures import EncoderConfig
from inference_kit.tools.export.programs.layers import Layers

_MASKED_SCORE = -1e30  # unlike -inf, it gives no NaN in a fully masked row
_MAX_RELATIVE_DISTANCE = 128  # MPNet puts all greater distances in its last bucket


class Packing:
    """Maps between a padded batch [row_count, length] and its packed tokens.

    A position is packed if `mask` is true or if it is in column 0, which a classifier reads even
    when it is masked. Every row therefore has a token, and no row refers to another row's.
    """

    def __init__(self, mask: Any) -> None:
        self.mask = mask
        is_packed = mask | tf.equal(tf.range(tf.shape(mask)[1]), 0)
        self.coordinates = tf.cast(tf.where(is_packed), tf.int32)
        self.rows, self.columns = self.coordinates[:, 0], self.coordinates[:, 1]
        # The packed index for each position. A masked position repeats the preceding token.
        counts = tf.cumsum(tf.reshape(tf.cast(is_packed, tf.int32), [-1]))
        self.indices = tf.reshape(counts - 1, tf.shape(mask))

    def pack_tokens(self, padded: Any) -> Any:
        return tf.gather_nd(padded, self.coordinates)

    def unpack_tokens(self, packed: Any) -> Any:
        """Return [row_count, length, size], with 0 at masked positions."""
        return tf.where(self.mask[:, :, None], tf.gather(packed, self.indices), 0.0)

    def select_columns(self, packed: Any, columns: Any) -> Any:
        """Return the token at `columns` [row_count] of each row."""
        return tf.gather(packed, tf.gather(self.indices, columns, batch_dims=1))


class Encoder:
    def __init__(self, config: EncoderConfig, layers: Layers, packing: Packing) -> None:
        self.config, self.layers, self.packing = config, layers, packing
        # Attention omits the trailing columns that are masked in every row.
        self.length = tf.maximum(tf.reduce_max(packing.columns), 0) + 1
        self.key_indices = packing.indices[:, : self.length]
        self.score_bias = tf.where(packing.mask[:, None, None, : self.length], 0.0, _MASKED_SCORE)
        self.has_keys = tf.cast(tf.reduce_any(packing.mask, 1, keepdims=True), tf.float32)

    def encode_tokens(self, states: Any, output_columns: Any = None) -> Any:
        """Run all layers on the packed embeddings `states`.

        With `output_columns` [row_count], the last layer computes only that token of each row,
        and the result has shape [row_count, hidden_size].
        """
        architecture = self.config.architecture
        for index in range(self.config.layer_count):
            query_columns = output_columns if index == self.config.layer_count - 1 else None
            states = self._apply_layer(states, architecture.layer.format(index), query_columns)
        if architecture.is_pre_norm:
            return self.layers.apply_layer_norm(states, "layernorm")
        return states

    def _apply_layer(self, states: Any, prefix: str, query_columns: Any) -> Any:
        architecture, layers = self.config.architecture, self.layers
        is_pre_norm = architecture.is_pre_norm

        def normalize_if(condition: bool, values: Any, name: str) -> Any:
            return layers.apply_layer_norm(values, prefix + name) if condition else values

        def project_output(values: Any, name: str, scale_name: str) -> Any:
            scale = layers.get_weight(prefix + scale_name) if architecture.has_layer_scale else 1
            return layers.apply_dense(values, prefix + name, scale=scale)

        values = normalize_if(is_pre_norm, states, architecture.attention_norm)
        values = self._apply_attention(values, prefix, query_columns)
        if query_columns is not None:
            states = self.packing.select_columns(states, query_columns)
        states += project_output(values, architecture.attention_output, "layer_scale1.lambda1")
        states = normalize_if(not is_pre_norm, states, architecture.attention_norm)

        values = normalize_if(is_pre_norm, states, architecture.output_norm)
        values = layers.apply_dense(
            values, prefix + architecture.intermediate, activation=self.config.activation
        )
        states += project_output(values, architecture.output, "layer_scale2.lambda1")
        return normalize_if(not is_pre_norm, states, architecture.output_norm)

    def _apply_attention(self, states: Any, prefix: str, query_columns: Any) -> Any:
        """Return the packed context of every token, or of the tokens at `query_columns`."""
        architecture, head_count = self.config.architecture, self.config.head_count
        names = [prefix + architecture.query_key_value.format(n) for n in architecture.projections]
        if query_columns is None:
            query, key, value = self._project_heads(states, names, self.key_indices)
            rows, query_indices = self.packing.rows, self.packing.columns
            query_columns = tf.range(self.length)[None]
        else:
            key, value = self._project_heads(states, names[1:], self.key_indices)
            query_states = self.packing.select_columns(states, query_columns)
            rows, query_indices = tf.range(tf.size(query_columns)), 0
            (query,) = self._project_heads(query_states, names[:1], rows[:, None])
            query_columns = query_columns[:, None]
        head_size, query_length = query.shape[-1], tf.shape(query_columns)[1]
        # With oneDNN, TF Serving fuses the product, the scaling and the mask into one kernel.
        scores = tf.matmul(query, key, transpose_b=True) * head_size**-0.5 + self.score_bias
        if architecture.has_relative_bias:
            scores += self._compute_relative_bias(query_columns)
        context = tf.reshape(tf.matmul(tf.nn.softmax(scores), value), [-1, head_size])
        first_indices = rows * head_count * query_length + query_indices
        context = tf.gather(context, first_indices[:, None] + tf.range(head_count) * query_length)
        # As in PyTorch's scaled_dot_product_attention, a fully masked row has a context of 0.
        return tf.reshape(context, [-1, head_count * head_size]) * tf.gather(self.has_keys, rows)

    def _project_heads(self, states: Any, names: list[str], indices: Any) -> list[Any]:
        """Apply several projections as one MatMul, and gather the tokens at `indices` from each.

        One gather both pads and transposes to [row_count, head_count, length, head_size].
        """
        projected = self.layers.apply_dense(states, *names)
        total_head_count = len(names) * self.config.head_count
        heads = tf.reshape(projected, [-1, projected.shape[1] // total_head_count])
        head_offsets = np.arange(total_head_count, dtype=np.int32).reshape(len(names), -1, 1)
        first_indices = indices[:, None, :] * total_head_count
        return [tf.gather(heads, first_indices + offsets) for offsets in head_offsets]

    def _compute_relative_bias(self, query_columns: Any) -> Any:
        """Return MPNet's bias for each head, query column and key column.

        The buckets are precomputed: Grappler rewrites their formula, which changes the bucket of
        a distance of 64.
        """
        distances = np.arange(-_MAX_RELATIVE_DISTANCE, _MAX_RELATIVE_DISTANCE + 1)
        # 16 buckets for each direction: 8 exact distances, then 2 buckets for each doubling.
        magnitudes = np.abs(distances)
        logarithmic = 8 + (2 * np.log2(np.maximum(magnitudes, 8) / 8)).astype(int)
        buckets = np.where(magnitudes < 8, magnitudes, logarithmic.clip(max=15))
        table = self.layers.get_weight("encoder.relative_attention_bias.weight")
        offsets = tf.range(self.length) - query_columns[:, :, None] + _MAX_RELATIVE_DISTANCE
        offsets = tf.clip_by_value(offsets, 0, 2 * _MAX_RELATIVE_DISTANCE)
        return tf.transpose(tf.gather(table[buckets + 16 * (distances > 0)], offsets), [0, 3, 1, 2])

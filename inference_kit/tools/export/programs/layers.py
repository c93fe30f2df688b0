"""Embedding, dense and LayerNorm layers whose weights come from a PyTorch checkpoint."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from inference_kit.errors import UsageError, format_value

ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "Identity": lambda values: values,
    # With oneDNN, TF Serving fuses this form of GELU into the preceding MatMul.
    "GELU": lambda values: 0.5 * values * (1.0 + tf.math.erf(values * math.sqrt(0.5))),
    "ReLU": tf.nn.relu,
    "SiLU": lambda values: values * tf.sigmoid(values),
    "Tanh": tf.tanh,
    "TanhGELU": partial(tf.nn.gelu, approximate=True),
}


@dataclass(frozen=True)
class Layers:
    """Applies a checkpoint's layers by name."""

    weights: Mapping[str, Any]
    epsilon: float = 0.0  # of LayerNorm
    _variables: dict[str, Any] = field(default_factory=dict)

    def get_weight(self, name: str) -> Any:
        if name not in self.weights:
            raise UsageError(
                f"The checkpoint has no weight {format_value(name)}. Save the model again with "
                "save_pretrained()."
            )
        return np.asarray(self.weights[name], np.float32)

    def _get_variable(self, name: str, value: Any) -> Any:
        """Return a matrix as a variable, which is created only in the first trace.

        As constants, the matrices would count towards protobuf's 2 GiB limit, and TF Serving would
        hold about ten copies of them. oneDNN would also cache them in the layout for the first
        call's token count, and reorder them on every call that needs another layout.
        """
        if name not in self._variables:
            with tf.init_scope():
                self._variables[name] = tf.Variable(value, trainable=False)
        return self._variables[name]

    def apply_embedding(self, indices: Any, name: str) -> Any:
        return tf.gather(self._get_variable(name, self.get_weight(f"{name}.weight")), indices)

    def apply_dense(
        self, values: Any, *names: str, activation: str = "Identity", scale: Any = 1
    ) -> Any:
        """Apply the dense layers `names` as one MatMul, and concatenate their outputs.

        `values` must be 2-D for TF Serving to fuse the bias and activation. `scale` is folded
        into the weights.
        """
        kernel = np.concatenate([self.get_weight(f"{name}.weight") for name in names]).T
        values = tf.matmul(values, self._get_variable(",".join(names), kernel * scale))
        if f"{names[0]}.bias" in self.weights:
            bias = np.concatenate([self.get_weight(f"{name}.bias") for name in names])
            values = tf.nn.bias_add(values, bias * scale)
        return ACTIVATIONS[activation](values)

    def apply_layer_norm(self, values: Any, name: str) -> Any:
        # Do not use tf.nn.moments with tf.nn.batch_normalization. With oneDNN, TF Serving 2.19
        # fuses that pattern into a kernel that replaces the graph's epsilon with 0.001.
        centered = values - tf.reduce_mean(values, 1, keepdims=True)
        variance = tf.reduce_mean(tf.square(centered), 1, keepdims=True)
        normalized = centered * tf.math.rsqrt(variance + self.epsilon)
        scaled = normalized * self.get_weight(f"{name}.weight")
        return tf.nn.bias_add(scaled, self.get_weight(f"{name}.bias"))

"""A model's signatures: the names, dtypes and shapes of its inputs and outputs."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, get_args

import numpy as np

from inference_kit.errors import BadRequest, UsageError, format_names, format_value
from inference_kit.tensors import dtypes
from inference_kit.tensors.dtypes import DType

Shape = tuple[int, ...]

DEFAULT_SIGNATURE = "serving_default"
REQUEST_INPUTS_SIGNATURE = (
    "request_inputs"  # the name of the signature that `request_inputs` declares
)
_NOT_CALLABLE = ("__saved_model_init_op", "__saved_model_train_op")


@dataclass(frozen=True)
class TensorSpec:
    name: str
    dtype: DType
    shape: Shape | None  # -1 for an axis of any size; None for any rank
    optional: bool = False
    # A sparse or ragged tensor under one name, which TF Serving can neither feed nor fetch.
    composite: bool = False

    def __str__(self) -> str:
        return f"{format_value(self.name)} ({self.dtype.name} {format_shape(self.shape)})"

    @cached_property
    def label(self) -> str:
        return f"Input {self}"


@dataclass(frozen=True)
class Feature:
    """One feature that the graph parses out of a serialized tf.Example."""

    name: str
    dtype: DType  # float32, int64 or string
    shape: Shape | None  # of one example; None for a list of any length
    default: Any = None  # nested lists or a scalar, if it is a constant in the graph
    required: bool = False


@dataclass(frozen=True)
class Composite:
    """A ragged or sparse argument that the export split into several dense inputs."""

    name: str
    kind: Literal["ragged", "sparse"]
    # Input names. Ragged: values, then row splits from outermost to innermost.
    # Sparse: indices, values, dense shape.
    parts: tuple[str, ...]
    shape: Shape | None

    @property
    def values(self) -> str:
        """The name of the input that holds its values."""
        return self.parts[1 if self.kind == "sparse" else 0]


@dataclass(frozen=True)
class Signature:
    name: str
    inputs: Mapping[str, TensorSpec]
    outputs: Mapping[str, TensorSpec]
    method: str = "predict"  # or classify, regress
    # The remaining fields come from analysis of the graph; see tfs/saved_model/.
    example_input: str | None = None
    features: Mapping[str, Feature] = field(default_factory=dict)
    composites: Mapping[str, Composite] = field(default_factory=dict)
    is_stateless: bool = field(default=False, compare=False)  # a call is safe to repeat
    has_independent_rows: bool = field(default=False, compare=False)  # only if proven
    column_names: tuple[str, ...] = field(default=(), compare=False)  # from `package --sample`

    @cached_property
    def has_batch_axis(self) -> bool:
        """Whether every input and output can have any number of rows."""
        specs = (*self.inputs.values(), *self.outputs.values())
        return not self.composites and all(s.shape is None or s.shape[:1] == (-1,) for s in specs)

    @cached_property
    def token_inputs(self) -> tuple[str, ...]:
        """The inputs with a variable token axis, mask first; empty unless there is one mask."""
        specs = self.inputs.values()
        masks = [s.name for s in specs if "mask" in s.name.lower() and s.shape == (-1, -1)]
        tokens = [s for s in specs if s.shape and s.shape[:2] == (-1, -1) and s.name not in masks]
        if len(masks) != 1 or not self.has_batch_axis or any(s.dtype.is_string for s in specs):
            return ()
        return (*masks, *(spec.name for spec in tokens))

    @cached_property
    def column_specs(self) -> Mapping[str, TensorSpec]:
        """The targets for a table's columns: the inputs, or the features of a tf.Example input."""
        if not (self.example_input and self.features):
            return self.inputs
        specs = {name: spec for name, spec in self.inputs.items() if name != self.example_input}
        for name, feature in self.features.items():
            shape = (-1, -1) if feature.shape is None else (-1, *feature.shape)
            specs[name] = TensorSpec(name, feature.dtype, shape, not feature.required)
        return specs

    @cached_property
    def features_with_default(self) -> set[str]:
        return {name for name, feature in self.features.items() if not feature.required}

    def get_fixed_inputs(self, size: int) -> set[str]:
        """Return the inputs whose first dimension is fixed at `size`: it is no batch axis."""
        return {name for name, spec in self.inputs.items() if (spec.shape or ())[:1] == (size,)}

    def describe_inputs(self) -> str:
        return ", ".join(map(str, self.inputs.values())) or "no inputs"

    def with_example_input(self) -> "Signature":
        """Return this classify or regress signature with serialized Examples as its input."""
        examples = TensorSpec("inputs", dtypes.STRING, (-1,))
        return replace(self, inputs={"inputs": examples}, example_input="inputs")


def parse_tensor_specs(declarations: Mapping[str, Any]) -> dict[str, TensorSpec]:
    """Parse `{name: dtype}` for one value per row, or `{name: (dtype, shape)}`.

    A type such as `str | None` makes its input optional.
    """
    specs = {}
    for name, declaration in declarations.items():
        is_pair = isinstance(declaration, tuple) and len(declaration) == 2
        dtype, shape = declaration if is_pair else (declaration, (-1,))
        if optional := get_args(dtype)[1:] == (type(None),):
            dtype = get_args(dtype)[0]
        try:
            key = "string" if dtype in (str, bytes) else dtype
            tensor_dtype = dtypes.DTYPES.get(key) or dtypes.DTYPES[np.dtype(dtype).name]
            sizes = None if shape is None else tuple(-1 if n is None else int(n) for n in shape)
        except (TypeError, KeyError, ValueError):
            raise UsageError(
                f"{format_value(name)} is declared as {format_value(declaration)}. Give a dtype, "
                "such as str, or a dtype and a shape, such as ('float32', (-1, 4))."
            ) from None
        specs[name] = TensorSpec(name, tensor_dtype, sizes, optional)
    return specs


def make_empty_arrays(
    specs: Mapping[str, TensorSpec], names: Sequence[str] = ()
) -> dict[str, dtypes.Array]:
    """Return an array with zero rows for each spec, or for the names in `names`."""
    return {
        name: np.empty((0, *map(abs, (specs[name].shape or ())[1:])), specs[name].dtype.numpy)
        for name in names or specs
    }


def get_natural_sort_key(name: str) -> list[str]:
    """Return a sort key that puts output_2 before output_10."""
    return [re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), name), name]


def format_shape(shape: Shape | None) -> str:
    return "of any shape" if shape is None else str(list(shape))


def parse_signature_defs(definitions: Mapping[str, Any]) -> dict[str, Signature]:
    """Return the callable signatures among a model's `SignatureDef` messages, by name."""
    return {
        name: _parse_signature(name, definitions[name])
        for name in sorted(definitions)
        if name not in _NOT_CALLABLE
    }


def select_signature(signatures: Mapping[str, Signature], name: str | None) -> Signature:
    """Return the signature `name`; by default serving_default, or the only one."""
    if not name and len(signatures) == 1:
        return next(iter(signatures.values()))
    if (name or DEFAULT_SIGNATURE) in signatures:
        return signatures[name or DEFAULT_SIGNATURE]
    raise BadRequest(
        f"The model has no signature {format_value(name or DEFAULT_SIGNATURE)}; it has "
        f'{format_names(signatures)}. Choose one with "signature_name" in JSON, '
        "the custom attribute "
        "tfs-signature, or signature= in inference.py."
    )


def _parse_signature(name: str, definition: Any) -> Signature:
    inputs, outputs = (
        {
            key: _parse_tensor_info(key, infos[key], key in optional)
            for key in sorted(infos, key=get_natural_sort_key)
        }
        for infos, optional in ((definition.inputs, definition.defaults), (definition.outputs, ()))
    )
    method = definition.method_name.rpartition("/")[2]
    if method not in ("classify", "regress") or list(inputs) != ["inputs"]:
        return Signature(name, inputs, outputs)
    signature = Signature(name, inputs, outputs, method)
    return signature.with_example_input() if inputs["inputs"].dtype.is_string else signature


def _parse_tensor_info(name: str, info: Any, optional: bool) -> TensorSpec:
    has_rank = info.HasField("tensor_shape") and not info.tensor_shape.unknown_rank
    shape = tuple(dim.size for dim in info.tensor_shape.dim) if has_rank else None
    composite = info.HasField("coo_sparse") or info.HasField("composite_tensor")
    return TensorSpec(name, dtypes.get_dtype_by_code(info.dtype), shape, optional, composite)

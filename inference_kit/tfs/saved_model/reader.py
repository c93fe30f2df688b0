"""Reads a SavedModel's signatures from saved_model.pb, without TensorFlow."""

import dataclasses
import mmap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from google.protobuf.message import DecodeError

from inference_kit.errors import UsageError, format_names
from inference_kit.tensors.dtypes import STRING
from inference_kit.tensors.protos.wire import iterate_fields
from inference_kit.tensors.signature import Signature, parse_signature_defs
from inference_kit.tfs.saved_model.composites import find_composites
from inference_kit.tfs.saved_model.effects import Effects, find_effects
from inference_kit.tfs.saved_model.features import find_example_features
from inference_kit.tfs.saved_model.graph import MetaGraph, get_producer_name, parse_attribute
from inference_kit.tfs.saved_model.layout import GRAPH_FILE
from inference_kit.tfs.saved_model.records import TokenLayout, read_independence_record, read_record
from inference_kit.tfs.saved_model.rows import prove_row_independence

_OUTPUTS_FILE = "assets.extra/inference-kit-outputs.json"
_COLUMNS_FILE = "assets.extra/inference-kit-columns.json"
LAYER_NORM_OPERATIONS = {"SquaredDifference", "Rsqrt"}
_CONVOLUTIONS = {"Conv2D", "Conv3D", "DepthwiseConv2dNative"}
_META_GRAPHS_FIELD = 2  # of the SavedModel message


@dataclasses.dataclass(frozen=True)
class AnalyzedSignature(Signature):
    """A signature with the results of the static analysis of its graph."""

    effects: Effects = dataclasses.field(default_factory=Effects)
    token_layout: TokenLayout | None = None  # from a valid independence record
    is_compute_bound: bool = False  # an encoder or a convolutional network


def read_signatures(version_directory: Path) -> dict[str, AnalyzedSignature]:
    """Return the callable signatures by name."""
    with open_serving_graph(version_directory) as graph:
        signatures = parse_signature_defs(graph.signature_defs)
        return _analyze_signatures(signatures, graph, version_directory)


def add_graph_analysis(
    signatures: Mapping[str, Signature], version_directory: Path
) -> dict[str, Signature]:
    """Add the results of the graph analysis to signatures that TF Serving reported."""
    with open_serving_graph(version_directory) as graph:
        return {**signatures, **_analyze_signatures(signatures, graph, version_directory)}


def read_operation_names(version_directory: Path) -> frozenset[str]:
    """Return the operations that the SavedModel defines. It omits those of branches and loops."""
    with open_serving_graph(version_directory) as graph:
        return graph.operations


def prefers_onednn(version_directory: Path) -> bool:
    """Whether TF Serving runs this model faster with oneDNN, and with equal results."""
    names = read_operation_names(version_directory)
    is_convolutional = not _CONVOLUTIONS.isdisjoint(names) and not names >= LAYER_NORM_OPERATIONS
    return is_convolutional or bool(read_independence_record(version_directory))


def has_frozen_layer_norm(version_directory: Path) -> bool:
    """Whether oneDNN may fuse a layer normalization into a kernel that ignores its epsilon.

    TF Serving 2.19 does so if the weights are constants. The kit's own freezing prevents it.
    """
    names = read_operation_names(version_directory)
    return names >= LAYER_NORM_OPERATIONS and names.isdisjoint({"VarHandleOp", "VariableV2"})


@contextmanager
def open_serving_graph(version_directory: Path) -> Iterator[MetaGraph]:
    """Yield the graph that TF Serving loads, and report parse errors in the block as UsageError."""
    path = version_directory / GRAPH_FILE
    try:
        # mmap avoids reading a frozen graph's weights. It is closed with its last view.
        with path.open("rb") as file:
            content = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        graphs = [
            MetaGraph(view)
            for number, view in iterate_fields(content)
            if number == _META_GRAPHS_FIELD
        ]
        if not graphs:
            raise ValueError("it contains no graph")
        served_graph = next((graph for graph in graphs if graph.tags == {"serve"}), None)
        if served_graph is None:
            raise UsageError(
                f"{path} has no graph whose only tag is 'serve', which TF Serving requires; its "
                f"tags are {format_names('+'.join(sorted(graph.tags)) for graph in graphs)}. "
                "Export it again with that tag."
            )
        yield served_graph
    except (ValueError, TypeError, IndexError, StopIteration, DecodeError) as error:
        raise UsageError(
            f"{path} is corrupt or is no SavedModel ({error}). It may be a frozen GraphDef or a "
            "Git LFS pointer: export or download the model again."
        ) from None


def _analyze_signatures(
    signatures: Mapping[str, Signature], graph: MetaGraph, version_directory: Path
) -> dict[str, AnalyzedSignature]:
    analyzed, layouts = {}, read_independence_record(version_directory)
    # The output order holds for any graph with the same output names, so it has no hash.
    output_names = read_record(version_directory, _OUTPUTS_FILE, "outputs", check_hash=False)
    column_names = read_record(version_directory, _COLUMNS_FILE, "columns")
    for name, signature in signatures.items():
        if name not in graph.signature_defs:
            continue
        tensors = {key: info.name for key, info in graph.signature_defs[name].inputs.items()}
        if signature.method != "predict" and _is_string_tensor(graph, tensors["inputs"]):
            signature = signature.with_example_input()  # some TF1 exports declare another dtype
        values = {
            item.name: getattr(signature, item.name) for item in dataclasses.fields(signature)
        }
        values |= find_example_features(signature, tensors, graph)
        values["composites"] = find_composites(signature, tensors, graph)
        values["effects"] = find_effects(graph, name)
        values["is_stateless"] = values["effects"] == Effects()
        if values["is_stateless"] and signature.has_batch_axis and not values["composites"]:
            values["token_layout"] = layouts.get(name)
            values["has_independent_rows"] = name in layouts or prove_row_independence(graph, name)
        values["is_compute_bound"] = name in layouts or bool(_CONVOLUTIONS & graph.operations)
        if set(output_names.get(name, ())) == signature.outputs.keys():
            values["outputs"] = {key: signature.outputs[key] for key in output_names.get(name, ())}
        values["column_names"] = tuple(column_names.get(name, ()))
        analyzed[name] = AnalyzedSignature(**values)
    return analyzed


def _is_string_tensor(graph: MetaGraph, tensor: str) -> bool:
    node = graph.main.nodes.get(get_producer_name(tensor))
    return node is not None and parse_attribute(node, "dtype").type == STRING.code

"""Static analysis of a signature's state changes, side effects and random operations."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from inference_kit.tfs.saved_model.graph import (
    Body,
    MetaGraph,
    get_output_shapes,
    get_producer_name,
    parse_attribute,
)

# Operations that change nothing outside the call, although TensorFlow marks most as stateful.
_READ_ONLY = re.compile(
    r"(ReadVariableOp|VarHandleOp|VarIsInitializedOp|Variable(Shape)?|IsVariableInitialized"
    r"|ResourceGather(Nd)?|(Anonymous)?(Mutable(Dense)?)?HashTable(OfTensors)?|DisableCopyOnRead"
    r"|LookupTable(Find|Size|Export)|StatefulPartitionedCall|XlaCallModule|If|While|Case|Assert"
    r"|CheckNumerics|TensorArray\w*|Stack(Push|Pop|Close)?|Empty|CudnnRNN|NoOp|IdentityN?|Const"
    r"|Ref(Switch|Enter|Exit|Identity|Merge|NextIteration)|Stateless\w+|Sentencepiece\w*"
    r"|SimpleML(InferenceOp\w*|(Create)?ModelResource))(V\d)?"
)
_RANDOM = re.compile(
    "Random|Rng|Multinomial|Normal$|NormalV2|Sample|^Stateful(Uni|Sta)|Fractional|NonDeterministic"
)
_STATE = re.compile("Assign|Resource|Table|Queue|Scatter|Apply|Accumulator|Stage|CountUpTo|Barrier")
# A SavedModel omits the definitions of operations that only branches and loops use.
_UNDEFINED_STATEFUL = re.compile(
    "Assign|Resource|Table|Queue|^Scatter(?!Nd$)|Apply|Accumulator|Stage|CountUpTo|Barrier|Print"
    "|File|Save|Restore|Summary|PyFunc|Timestamp|Iterator|Reader|Collective|Mutex|Send|Recv|Debug"
)
_INTEGER_DTYPE_CODES = {3, 9, 22, 23}


@dataclass(frozen=True)
class Effects:
    """The names of the operations that make a call unsafe to repeat, batch or warm up."""

    state: tuple[str, ...] = ()  # these write a variable, table or queue
    side_effects: tuple[str, ...] = ()  # printing, files, clocks and other stateful operations
    random: tuple[str, ...] = ()


def find_effects(graph: MetaGraph, signature_name: str) -> Effects:
    """Classify every operation that a call can run, including nested functions and branches."""
    definition = graph.signature_defs[signature_name]
    input_nodes = {get_producer_name(info.name) for info in definition.inputs.values()}
    outputs = [info.name for info in definition.outputs.values()]
    skipped = input_nodes | _find_inactive_nodes(graph.main, input_nodes)
    executed = {graph.main: _find_ancestors(graph.main, outputs, skipped, follow_control=True)}
    pending = [graph.main]
    while pending:
        body = pending.pop()
        for node in executed[body].values():
            for function in map(
                graph.get_function, _list_called_functions(body, node, input_nodes)
            ):
                if function and function not in executed:
                    executed[function] = function.nodes
                    pending.append(function)

    operations = {node.op for nodes in executed.values() for node in nodes.values()}
    seeded = {name for name in operations if name.startswith("Stateless") and _RANDOM.search(name)}
    state, side_effects, random = set[str](), set[str](), set[str]()
    for body, nodes in executed.items():
        roots = [*body.results, *(name for name, node in nodes.items() if node.op == "Assert")]
        used = nodes if body is graph.main else _find_ancestors(body, roots, set())
        for node in nodes.values():
            if _READ_ONLY.fullmatch(node.op) or graph.get_function(node.op):
                continue
            if _RANDOM.search(node.op):
                random |= {node.op} if node.name in used else set()
            elif seeded and _is_seed_update(body, node):
                # Keras 3 advances a seed even for a dropout mask that inference does not use.
                is_used = any(reader.name in used for reader, _ in body.consumers[node.input[0]])
                random |= seeded if is_used or node.input[0] in body.results else set()
            elif _is_stateful(graph, body, node):
                (state if _STATE.search(node.op) else side_effects).add(node.op)
    return Effects(tuple(sorted(state)), tuple(sorted(side_effects)), tuple(sorted(random)))


def _is_stateful(graph: MetaGraph, body: Body, node: Any) -> bool:
    if definition := graph.op_defs.get(node.op):
        return definition.is_stateful or any(argument.is_ref for argument in definition.input_arg)
    # tf.function adds a control edge to every stateful operation, including custom ones.
    has_control_edge = node.name in body.control_outputs or f"^{node.name}" in body.consumers
    return has_control_edge or bool(_UNDEFINED_STATEFUL.search(node.op))


def _is_seed_update(body: Body, node: Any) -> bool:
    """Whether `node` assigns two integers, which is the state of a Keras 3 SeedGenerator."""
    if (
        node.op != "AssignVariableOp"
        or parse_attribute(node, "dtype").type not in _INTEGER_DTYPE_CODES
    ):
        return False
    value = body.nodes.get(get_producer_name(node.input[1]))
    return value is not None and get_output_shapes(value) == [(2,)]


def _find_ancestors(
    body: Body, tensors: Iterable[str], skipped: set[str], follow_control: bool = False
) -> dict[str, Any]:
    ancestors, pending = {}, list(tensors)
    while pending:
        tensor = pending.pop()
        name = get_producer_name(tensor.lstrip("^") if follow_control else tensor)
        if name in body.nodes and name not in ancestors and name not in skipped:
            ancestors[name] = body.nodes[name]
            pending += body.nodes[name].input
    return ancestors


def _find_inactive_nodes(body: Body, input_nodes: set[str]) -> set[str]:
    """Find the TF1 branches that a constant predicate disables, such as Keras's training phase."""
    pending = []
    for node in body.nodes.values():
        if (
            node.op == "Switch"
            and (value := _get_predicate(body, node.input[1], input_nodes)) is not None
        ):
            inactive_tensors = (node.name, f"{node.name}:0") if value else (f"{node.name}:1",)
            readers = body.consumers.get(node.name, ())
            pending += [reader for reader, i in readers if reader.input[i] in inactive_tensors]
    inactive = set()
    while pending:
        node = pending.pop()
        if node.op not in ("Merge", "RefMerge") and node.name not in inactive:
            inactive.add(node.name)
            for name in (node.name, f"^{node.name}"):
                pending += [reader for reader, _ in body.consumers.get(name, ())]
    return inactive


def _get_predicate(body: Body, tensor: str, input_nodes: set[str]) -> bool | None:
    """Return the value of a constant boolean, or None if a request can change it."""
    node = body.nodes.get(get_producer_name(tensor))
    if node is None or (node.name in input_nodes and not body.results):
        return None
    if node.op in ("Identity", "Squeeze", "PlaceholderWithDefault"):
        return _get_predicate(body, node.input[0], input_nodes)
    values = parse_attribute(node, "value").tensor.bool_val if node.op == "Const" else []
    return bool(values[0]) if len(values) == 1 else None


def _list_called_functions(body: Body, node: Any, input_nodes: set[str]) -> Iterator[str]:
    yield node.op
    keys = [key for key in node.attr if not key.startswith("_") and node.op != "Const"]
    if node.op == "If" and (value := _get_predicate(body, node.input[0], input_nodes)) is not None:
        keys = ["then_branch" if value else "else_branch"]
    for key in keys:
        functions = parse_attribute(node, key)
        yield from (function.name for function in (functions.func, *functions.list.func))

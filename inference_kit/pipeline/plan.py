"""Everything about a request that does not depend on its body, computed once and cached."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

from inference_kit.codecs import catalog, media
from inference_kit.errors import BadRequest, NotFound, format_names, format_value
from inference_kit.options import Options
from inference_kit.pipeline import archive
from inference_kit.runtime import budget, settings
from inference_kit.runtime.scope import get_scope
from inference_kit.tensors import dense
from inference_kit.tensors.payload import Source
from inference_kit.tensors.signature import Signature, select_signature
from inference_kit.tfs.call import Call, Model
from inference_kit.tfs.server import Server

METHOD_OUTPUTS = {"regress": {"outputs"}, "classify": {"classes", "scores"}}


class Headers(NamedTuple):
    """The parsed request headers. A field is None if the caller did not set it."""

    content_type: str
    accept: str
    rest_model: str  # the model in the container's `rest_uri`
    model: str | None
    version: int | None
    method: str
    signature: str | None
    outputs: tuple[str, ...] | None
    error_lines: bool | None


class Selection(NamedTuple):
    """The version, signature and outputs that either the request or the script selects."""

    version: int | None
    signature: str | None
    outputs: tuple[str, ...] | None


@dataclass(frozen=True, eq=False)
class Route:
    """The part of the plan that is known before the model's signatures are."""

    headers: Headers
    options: Options  # `error_lines` is the effective value for these headers
    server: Server
    options_override_request: bool  # true for `predict`, false for `make_handler`

    @cached_property
    def is_plain_json(self) -> bool:
        """Whether the body is JSON that no option or attribute reinterprets."""
        options = self.options
        return self.headers.content_type == media.JSON and not (
            options.error_lines or options.keep or options.request_inputs
        )

    @cached_property
    def decode(self) -> Callable[[bytes, Options], Source]:
        return catalog.get_decoder(self.headers.content_type)

    @cached_property
    def response_types(self) -> list[str]:
        """The media types that Accept admits, in order of preference."""
        return catalog.negotiate_response_types(self.headers.accept, None)

    @cached_property
    def model_name(self) -> str | None:
        """None if there are several models and nothing selects one."""
        names = (self.headers.model, self.options.model)
        if settings.is_multi_model():
            return self.headers.rest_model
        name = next(filter(None, names[::-1] if self.options_override_request else names), None)
        if name or settings.has_explicit_default_model() or len(self.list_models()) < 2:
            return name or self.headers.rest_model
        return None

    @cached_property
    def version(self) -> int | None:
        return self.merge_selections(None).version

    def list_models(self) -> list[str]:
        return list(getattr(self.server, "model_names", None) or archive.list_model_names())

    def merge_selections(self, body_signature: str | None) -> Selection:
        headers, options = self.headers, self.options
        first = Selection(headers.version, body_signature or headers.signature, headers.outputs)
        second = Selection(options.version, options.signature, tuple(options.outputs or ()))
        if self.options_override_request:
            first, second = second, first
        is_other_model = headers.model and options.model and headers.model != options.model
        if is_other_model and not settings.is_multi_model():
            return first  # `second` was meant for the other model
        return Selection(
            second.version if first.version is None else first.version,
            first.signature or second.signature,
            first.outputs or second.outputs,
        )


@dataclass(frozen=True, eq=False)
class Plan:
    """One for each model, signature, Content-Type and Accept."""

    route: Route
    call: Call
    signature: Signature
    request_signature: Signature  # from `request_inputs`, or else the model's
    has_dense_inputs: bool

    @cached_property
    def output_response_types(self) -> list[str]:
        """The media types for the model's unmodified outputs. Raises a 406 if there is none."""
        names = list(self.call.outputs or self.signature.outputs)
        return catalog.negotiate_response_types(self.route.headers.accept, names or None)


@lru_cache(maxsize=256)
def get_route(
    headers: Headers,
    options: Options,
    server: Server,
    options_override_request: bool = False,
    allows_error_lines: bool = True,
) -> Route:
    requested = options.error_lines if headers.error_lines is None else headers.error_lines
    error_lines = requested and allows_error_lines and catalog.has_error_lines(headers.accept)
    if error_lines != options.error_lines:
        options = replace(options, error_lines=error_lines)
    return Route(headers, options, server, options_override_request)


def get_plan(route: Route, body_signature: str | None) -> Plan:
    """Return the plan for the current version of the route's model."""
    if (name := route.model_name) is None:
        raise BadRequest(
            f"This endpoint has the models {format_names(route.list_models())} and no default. "
            "Name one with the attribute tfs-model-name, or set model in inference.py."
        )
    scope = get_scope()
    scope.model_name, scope.model_exists = name, False
    model = get_model(route, name, route.version)
    scope.model_exists = True
    return _build_plan(route, model, body_signature)


def get_model(route: Route, name: str, version: int | None) -> Model:
    """Return the model's cached metadata, or fetch it from TF Serving."""
    server = route.server
    if model := server.get_cached_model(name, version):
        return model
    scope, is_multi_model = get_scope(), settings.is_multi_model()
    scope.record_stage("decode")
    try:
        with server.count_as_queued(budget.get_reserved_bytes(), route.options.max_queue_bytes):
            model = server.fetch_model(
                name, version, partial(archive.analyze_signatures, name, is_multi_model)
            )
    except NotFound:
        model_names = [] if is_multi_model else route.list_models()
        raise NotFound(
            f"No model {format_value(name)}{'' if version is None else f' of version {version}'} "
            "is loaded. Check tfs-model-name and tfs-model-version"
            + (f"; the models are {format_names(model_names)}." if model_names else ".")
        ) from None
    scope.record_stage("queue")
    return model


@lru_cache(maxsize=256)
def _build_plan(route: Route, model: Any, body_signature: str | None) -> Plan:
    options, selection = route.options, route.merge_selections(body_signature)
    signature = select_signature(model.signatures, selection.signature)
    if route.headers.method != "predict":
        signature = _adapt_to_method(signature, route.headers.method)
    outputs = set(selection.outputs or ())
    if unknown := outputs - signature.outputs.keys():
        raise BadRequest(
            f"Signature {format_value(signature.name)} has no output {format_names(unknown)}; it "
            f"has {format_names(signature.outputs)}."
        )
    declared = options.request_signature
    return Plan(
        route,
        Call(
            model, signature, tuple(name for name in signature.outputs if name in outputs), options
        ),
        signature,
        replace(declared, column_names=signature.column_names) if declared else signature,
        dense.is_supported(signature, options),
    )


def _adapt_to_method(signature: Signature, method: str) -> Signature:
    """Classify and Regress are Predict calls on tf.Examples, with fixed output names."""
    expected = METHOD_OUTPUTS[method]
    if list(signature.inputs) != ["inputs"] or not expected & signature.outputs.keys():
        raise BadRequest(
            f"Signature {format_value(signature.name)} does not support tfs-method={method}, which "
            f"requires the single input 'inputs' and an output among {format_names(expected)}. "
            "Remove "
            'tfs-method, or select another signature with "signature_name".'
        )
    return signature.with_example_input()

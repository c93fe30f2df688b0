"""Configures the templates that take text."""

from inference_kit.errors import UsageError
from inference_kit.tensors.signature import TensorSpec
from inference_kit.tools.codegen import labels, scores, tokens
from inference_kit.tools.codegen.context import (
    IMPORT_NUMPY,
    TemplateContext,
    format_literal,
    indent_lines,
)
from inference_kit.tools.export.huggingface import pooling, tasks, tokenizer
from inference_kit.tools.export.huggingface.configs import MODULES_CONFIG, make_unsupported_error

_SINGLE_TEXT = '{"text": str}'
_QUESTION_ANSWERING_WINDOW = 384  # max_seq_len of Transformers' pipeline
_POOLED_OUTPUT_NAMES = ("embeddings", "sentence_embedding")
_TOKEN_OUTPUT_NAMES = ("last_hidden_state", "token_embeddings", "sequence_output")
_POOLING_EXPRESSIONS = {
    "cls": "token_vectors[:, 0]",
    "max": "np.where(mask, token_vectors, -np.inf).max(1)",
    "mean": "(token_vectors * mask).sum(1) / mask.sum(1, token_vectors.dtype)",
}


def configure_text(context: TemplateContext) -> None:
    tokens.add_tokenizer(context, _SINGLE_TEXT, "text")


def configure_text_classifier(context: TemplateContext) -> None:
    tokens.add_tokenizer(context, '{"text": str, "text_pair": str | None}', tasks.TEXT_CLASSIFIER)
    scores.add_classifier(context)


def configure_reranker(context: TemplateContext) -> None:
    output = scores.select_output(context, lambda shape: shape[1:] in ((), (1,)), "[rows, 1]")
    context.variables["scores"], _ = scores.format_probabilities(context, output, tasks.RERANKER)
    tokens.add_tokenizer(context, '{"query": str, "passage": str}', tasks.RERANKER)
    context.keywords["postprocess"] = "postprocess"


def configure_token_classifier(context: TemplateContext) -> None:
    output = scores.select_output(context, lambda shape: len(shape) == 3, "[rows, tokens, classes]")
    if labels.count_labels(context) is None:
        raise UsageError("This template needs --labels FILE, with tags such as O, B-PER and I-PER.")
    labels.add_label_list(context, output, scores.count_classes(output))
    expression, _ = scores.format_probabilities(context, output, tasks.TOKEN_CLASSIFIER)
    context.variables["scores"] = expression
    tokens.add_window_tokenizer(context, _SINGLE_TEXT)
    strategies = '("first", "max", "average", "simple")'
    context.keywords["parameters"] = f'{{"aggregation_strategy": {strategies}}}'


def configure_question_answering(context: TemplateContext) -> None:
    outputs = context.signature.outputs
    if {"start_logits", "end_logits"} - outputs.keys():
        raise UsageError(
            "This template needs the outputs start_logits and end_logits; the model returns "
            f"{', '.join(map(str, outputs.values()))}. Use --template custom and ik.find_answers."
        )
    request_inputs = '{"question": str, "context": str}'
    tokens.add_window_tokenizer(context, request_inputs, _QUESTION_ANSWERING_WINDOW)
    context.keywords["parameters"] = "parameters"


def configure_embeddings(context: TemplateContext) -> None:
    configs, outputs = context.configs, context.signature.outputs
    is_pooled = bool(outputs.keys() & set(_POOLED_OUTPUT_NAMES))
    output = scores.select_output(
        context,
        lambda shape: len(shape) in (2, 3),
        "[rows, size] or [rows, tokens, size]",
        lambda spec: spec.name in (_POOLED_OUTPUT_NAMES if is_pooled else _TOKEN_OUTPUT_NAMES),
    )
    has_token_axis = len(output.shape) == 3 if output.shape else output.name in _TOKEN_OUTPUT_NAMES
    lines = [f'return {{"embeddings": outputs[{format_literal(output.name)}]}}']
    if has_token_axis:
        lines = _format_pooling(context, output)
    if not (configs and configs.modules) and (configs or has_token_axis):
        context.notes.append(
            f"No {MODULES_CONFIG} specifies this model's pooling, so it is the unnormalized mean "
            "of the tokens, as in Sentence Transformers."
        )
    tokens.add_tokenizer(context, _SINGLE_TEXT, tasks.EMBEDDINGS)
    context.keywords["postprocess"] = "postprocess"
    context.variables["pooling"] = indent_lines(lines)
    _add_prompts(context)


def _add_prompts(context: TemplateContext) -> None:
    """Set `$prompts` and `$texts`, which apply prompts and do_lower_case."""
    configs, lines, expression = context.configs, [], "text"
    context.variables["prompts"] = ""
    if configs and (prompts := tokenizer.get_prompts(configs)):
        default_prompt = format_literal(tokenizer.get_default_prompt(configs))
        context.variables["prompts"] = f"prompts = {format_literal(prompts)}"
        context.keywords["parameters"] = '{"prompt_name": tuple(prompts)}'
        lines.append(
            f'prompt = prompts.get(ik.request().parameters.get("prompt_name"), {default_prompt})'
        )
        expression = "prompt + text"
    if configs and tokenizer.is_lowercased(configs):
        expression = f"({expression}).lower()" if lines else "text.lower()"
    texts = f'[{expression} for text in inputs["text"]]'
    lines.append("texts = " + ('inputs["text"].tolist()' if expression == "text" else texts))
    context.variables["texts"] = indent_lines(lines)


def _format_pooling(context: TemplateContext, output: TensorSpec) -> list[str]:
    """Return the lines that pool in the script, for a graph that returns a vector per token."""
    config = pooling.read_pooling(context.configs) if context.configs else pooling.Pooling()
    mode = "Dense" if config.dense else " and ".join(config.modes)
    if context.configs and mode not in _POOLING_EXPRESSIONS:
        hint = "It can if it exports the SavedModel itself, from the model's directory."
        raise make_unsupported_error(
            context.configs.directory, f"{mode} after the graph's last output", hint
        )
    fields = tokens.map_input_fields(context.signature)
    mask_name = next((name for name in fields if fields[name] == "attention_mask"), None)
    if mask_name is None:
        raise UsageError(
            "The model has no attention mask input, so padding would change its embeddings. "
            "Export it with one, or pass the model's Hugging Face directory."
        )
    lines = [f"token_vectors = outputs[{format_literal(output.name)}]"]
    if mode != "cls":
        lines.append(f"mask = ik.request().inputs[{format_literal(mask_name)}][:, :, None] > 0")
    lines.append(f"vectors = {_POOLING_EXPRESSIONS[mode]}")
    if config.normalize:
        lines.append(
            "vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)"
        )
    if mode == "max" or config.normalize:
        context.imports.add(IMPORT_NUMPY)
    columns = f"[:, :{int(config.dimensions)}]" if config.dimensions else ""
    return [*lines, f'return {{"embeddings": vectors{columns}}}']

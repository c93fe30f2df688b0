"""Runs a Hugging Face model's reference pipeline in PyTorch.

Token limits, prompts and tokenizer settings come from the loaded library objects, never from the
kit's config readers. Otherwise an error in those readers would not show in the comparison.
"""

import base64
import inspect
import io
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from inference_kit.errors import UsageError
from inference_kit.tools.export.huggingface import tasks
from inference_kit.tools.export.huggingface.configs import ModelConfigs
from inference_kit.tools.export.programs import question_answering, samples, tokenizer_file

_PIPELINE_NAMES = {
    tasks.TEXT_CLASSIFIER: "text-classification",
    tasks.TOKEN_CLASSIFIER: "token-classification",
    tasks.IMAGE_CLASSIFIER: "image-classification",
    tasks.IMAGE_EMBEDDINGS: "image-feature-extraction",
}
_RECORDED_CLASS_COUNT = 20
_DEFAULT_WINDOW_TOKENS = 512  # for token classification by a model without a token limit
_UNLIMITED_LENGTH = 1 << 30


class ReferencePipeline:
    """A model's pipeline. Its rows are the instances of a request to the generated script."""

    def __init__(self, directory: str) -> None:
        self.configs = ModelConfigs(Path(directory))
        self.task = tasks.detect_task(self.configs)
        library = f"Transformers {transformers.__version__}"
        if pipeline_name := _PIPELINE_NAMES.get(self.task):
            self.pipeline = transformers.pipeline(
                pipeline_name, directory, dtype=torch.float32, device="cpu"
            )
            self.model, self.tokenizer = self.pipeline.model, self.pipeline.tokenizer
            self.name = f"the {pipeline_name} pipeline of {library}"
            if self.task == tasks.TOKEN_CLASSIFIER:
                _correct_window_offsets(self.pipeline)
        elif self.task == tasks.QUESTION_ANSWERING:
            model_class = transformers.AutoModelForQuestionAnswering
            self.model = model_class.from_pretrained(directory, dtype=torch.float32)
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
            self.name = f"question answering with {library}"
        else:
            import sentence_transformers

            class_name = "CrossEncoder" if self.task == tasks.RERANKER else "SentenceTransformer"
            self.pipeline = getattr(sentence_transformers, class_name)(
                directory, device="cpu", model_kwargs={"dtype": torch.float32}
            )
            self.model, self.tokenizer = self.pipeline[0].auto_model, self.pipeline.tokenizer
            self.name = f"{class_name} of Sentence Transformers {sentence_transformers.__version__}"
        if self.task not in tasks.IMAGE_TASKS:
            # The library does not check its limit against the model, which would then fail.
            limit = min(self.tokenizer.model_max_length, _count_positions(self.model))
            if limit < _UNLIMITED_LENGTH:
                self.tokenizer.model_max_length = limit
            elif self.task == tasks.TOKEN_CLASSIFIER:
                self.tokenizer.model_max_length = _DEFAULT_WINDOW_TOKENS

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def predict_rows(self, rows: list[Any], batch_size: int = 1, **parameters: Any) -> list[Any]:
        """Return the prediction for each row. A `batch_size` of 1 involves no padding."""
        options = {"batch_size": batch_size, **parameters}
        match self.task:
            case tasks.EMBEDDINGS:
                predictions = self.pipeline.encode(rows, **options).tolist()
            case tasks.RERANKER:
                pairs = [(row["query"], row["passage"]) for row in rows]
                predictions = self.pipeline.predict(pairs, **options).tolist()
            case tasks.QUESTION_ANSWERING:
                find_answer = question_answering.find_answer
                predictions = [find_answer(self.model, self.tokenizer, **row) for row in rows]
            case tasks.TOKEN_CLASSIFIER:
                options["stride"] = question_answering.get_stride(self.tokenizer.model_max_length)
                predictions = self.pipeline(rows, aggregation_strategy="first", **options)
            case tasks.TEXT_CLASSIFIER:
                options["top_k"] = _RECORDED_CLASS_COUNT
                predictions = self.pipeline(rows, truncation=True, **options)
            case tasks.IMAGE_CLASSIFIER:
                options["top_k"] = _RECORDED_CLASS_COUNT
                predictions = self.pipeline(list(map(_decode_image, rows)), **options)
            case tasks.IMAGE_EMBEDDINGS:
                images = list(map(_decode_image, rows))
                states = self.pipeline(images, return_tensors=True, **options)
                predictions = [tokens[0, 0].tolist() for tokens in states]
        return list(predictions)

    def truncate_row(self, row: Any) -> Any:
        """Remove trailing characters until `row` is within the token limit."""
        texts = list(row.values()) if isinstance(row, dict) else [row]
        while (
            len(self.tokenizer(*texts, verbose=False).input_ids) > self.tokenizer.model_max_length
        ):
            texts = [text[: len(text) * 15 // 16] for text in texts]
        return dict(zip(row, texts, strict=True)) if isinstance(row, dict) else texts[0]

    def list_prompt_names(self) -> list[str]:
        """Return the names of the non-empty prompts, unless pooling excludes prompt tokens."""
        if self.task != tasks.EMBEDDINGS or not self.pipeline[1].include_prompt:
            return []
        return [name for name, prompt in self.pipeline.prompts.items() if prompt]

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def compute_tensors(self, rows: list[Any]) -> dict[str, Any]:
        """Return `rows` as one padded batch of graph inputs, and the expected graph outputs.

        The outputs are computed for each row without padding, and then padded with NaN.
        """
        if self.task in tasks.IMAGE_TASKS:
            images = [_decode_image(row).convert("RGB") for row in rows]
            pixels = self.pipeline.image_processor(images, return_tensors="pt")["pixel_values"]
            inputs = {"pixel_values": pixels.permute(0, 2, 3, 1)}
            row_inputs = [{"pixel_values": image[None]} for image in pixels]
        else:
            inputs = self._tokenize_rows(rows)
            row_inputs = [
                {
                    name: torch.tensor(ids[index, None, :length]).long()
                    for name, ids in inputs.items()
                }
                for index, length in enumerate(inputs["attention_mask"].sum(1))
            ]
        if self.task in tasks.EMBEDDING_TASKS:
            return inputs | {"embeddings": np.array(self.predict_rows(rows), np.float32)}
        row_outputs = [self.model(**row) for row in row_inputs]
        pad_sequence = torch.nn.utils.rnn.pad_sequence
        return inputs | {
            name: pad_sequence([outputs[name][0] for outputs in row_outputs], True, float("nan"))
            for name in tasks.get_output_names(self.task)
        }

    def _tokenize_rows(self, rows: list[Any]) -> dict[str, Any]:
        if self.tokenizer.pad_token is None:
            raise UsageError(
                f"{type(self.tokenizer).__name__} has no pad_token, which batching requires. Set "
                "tokenizer.pad_token and save the tokenizer again."
            )
        texts = [tuple(row.values()) if isinstance(row, dict) else row for row in rows]
        if self.task == tasks.EMBEDDINGS:
            prompt = self.pipeline.prompts.get(self.pipeline.default_prompt_name) or ""
            texts = [prompt + text for text in rows]
        batch = self.tokenizer(
            texts, truncation=True, padding=True, padding_side="right", return_attention_mask=True
        )
        parameters = inspect.signature(self.model.forward).parameters
        return {name: np.array(ids, np.int32) for name, ids in batch.items() if name in parameters}


def record_predictions(
    source_directory: str,
    requests_path: str | None = None,
    tensors_path: str | None = None,
    tokenizer_path: str | None = None,
) -> Any:
    """Return the content of reference.json, for the requests in `requests_path` or the samples.

    Also save the last request's tensors and the tokenizer, if their paths are given.
    """
    reference = tokenizer_file.load_pretrained(ReferencePipeline, source_directory)
    configs, task = reference.configs, reference.task
    model_class = type(reference.model)
    _, loading_info = model_class.from_pretrained(configs.model_directory, output_loading_info=True)
    tasks.validate_weights(configs, loading_info["missing_keys"])
    if tokenizer_path and task not in tasks.IMAGE_TASKS:
        tokenizer_file.save_tokenizer(reference.tokenizer, tokenizer_path)
    if requests_path:
        requests, prompt_names = json.loads(Path(requests_path).read_bytes()), []
    else:
        requests, prompt_names = samples.generate_requests(task), reference.list_prompt_names()
        if task == tasks.TEXT_CLASSIFIER:  # the endpoint rejects text above the token limit
            requests = [list(map(reference.truncate_row, rows)) for rows in requests]
    if tensors_path:
        np.savez(tensors_path, **reference.compute_tensors(requests[-1]))
    cases = [{"instances": rows, "answers": reference.predict_rows(rows)} for rows in requests]
    for name in prompt_names:
        rows, parameters = requests[0][:1], {"prompt_name": name}
        predictions = reference.predict_rows(rows, **parameters)
        cases.append({"instances": rows, "parameters": parameters, "answers": predictions})
    record = {"pipeline": reference.name, "task": task, "cases": cases}
    config = reference.model.config
    if config.problem_type == "multi_label_classification" and config.num_labels > 1:
        record["multi_label"] = task in (tasks.TEXT_CLASSIFIER, tasks.IMAGE_CLASSIFIER)
    return json.loads(json.dumps(record, default=lambda number: number.item()))


def _correct_window_offsets(pipeline: Any) -> None:
    """Trim the leading space from the offsets of each later window's first token.

    With add_prefix_space, tokenizers mistakes that token for the start of the text and does not
    trim it, so an entity's span would depend on where a window starts.
    """
    if not getattr(pipeline.tokenizer.backend_tokenizer.post_processor, "trim_offsets", False):
        return
    gather_pre_entities = pipeline.gather_pre_entities

    def gather_trimmed(
        text: str, ids: Any, scores: Any, offsets: Any, *args: Any, **kwargs: Any
    ) -> Any:
        offsets = offsets.clone()
        start, end = offsets[1].tolist()
        if 0 < start < end and text[start] == " ":
            offsets[1, 0] += 1
        return gather_pre_entities(text, ids, scores, offsets, *args, **kwargs)

    pipeline.gather_pre_entities = gather_trimmed


def _count_positions(model: Any) -> int:
    """Return the number of tokens that the position embeddings of `model` cover."""
    for name, module in model.named_modules():
        if name.endswith(".position_embeddings"):
            reserved_count = 0 if module.padding_idx is None else module.padding_idx + 1
            return int(module.num_embeddings - reserved_count)
        if name.endswith(".embed_positions"):  # BART and RoFormer
            return int(model.config.max_position_embeddings)
    return _UNLIMITED_LENGTH


def _decode_image(row: dict[str, str]) -> Image.Image:
    return Image.open(io.BytesIO(base64.b64decode(row["b64"])))

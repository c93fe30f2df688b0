"""Configures the templates that take images."""

from inference_kit.errors import UsageError
from inference_kit.images.layout import ImageLayout, get_image_layout
from inference_kit.options import Options
from inference_kit.tensors.signature import TensorSpec
from inference_kit.tools.codegen import labels, scores
from inference_kit.tools.codegen.context import (
    IMPORT_NUMPY,
    TemplateContext,
    fill_template,
    format_literal,
    indent_lines,
)
from inference_kit.tools.export.huggingface import image_processor
from inference_kit.tools.signatures.logits import ScoreType, detect_score_type

# A flag also overrides these options of the Hugging Face image processor.
_OVERRIDDEN_OPTIONS = {"pixels": ("mean", "std"), "resize": ("resize_to",)}
# The role of each detector output, and substrings of its usual names.
_NAME_PARTS_BY_ROLE = {
    "boxes": ("box",),
    "scores": ("score", "confidence"),
    "classes": ("class", "label"),
    "count": ("num_", "valid", "count"),
}
_IGNORED_NAME_PARTS = ("raw_", "anchor", "multiclass", "keypoint", "entities", "names")


def configure_image_classifier(context: TemplateContext) -> None:
    scores.add_classifier(context)
    configure_image_processor(context)


def configure_image_processor(context: TemplateContext) -> None:
    configs, flags = context.configs, context.settings.options
    # A graph that takes files or uint8 pixels contains the image processor's steps.
    takes_floats = any(spec.dtype.numpy.kind == "f" for spec in context.signature.inputs.values())
    if (
        configs
        and takes_floats
        and (image_processor.read_processor_config(configs) or "pixels" not in flags)
    ):
        overridden = {name for flag in flags for name in _OVERRIDDEN_OPTIONS.get(flag, ())}
        options = image_processor.get_handler_options(configs)
        context.options |= {name: options[name] for name in options if name not in overridden}


def configure_detection(context: TemplateContext) -> None:
    _add_handler(context)
    names, settings = _find_detector_outputs(context), context.settings
    outputs = context.signature.outputs
    # Model Garden uses the Object Detection API's names, but with boxes in pixels.
    is_detection_api = names["boxes"] == "detection_boxes" and "image_info" not in outputs
    if not (box_format := settings.box_format or ("yxyx-normalized" if is_detection_api else None)):
        raise UsageError(
            f"The coordinate format of the output {names['boxes']!r} is unknown. Pass "
            "--box-format, such as yxyx-normalized (from 0 to 1) or xyxy-pixels."
        )
    order, unit = box_format.split("-")
    values = {role: f"outputs[{format_literal(name)}]" for role, name in names.items()}
    lines, fields = [], []
    if "count" in values:
        lines.append(f"selected[int({values['count']}.item()) :] = False  # the rest is padding")
    lines.append(f"boxes = {values['boxes']}.reshape(-1, 4)[selected]")
    if "classes" in values:
        lines.append(f"classes = {values['classes']}.ravel()[selected].astype(int)")
        fields.append('"classes": classes,')
    if settings.labels:
        if "classes" not in values:
            raise UsageError("--labels needs an output of classes. List it third in --outputs.")
        labels.add_label_map(context, outputs[names["classes"]], -1, int(is_detection_api))
        fields.append('"labels": [labels_by_class.get(class_id) for class_id in classes.tolist()],')
    context.options["outputs"] = list(names.values())
    context.keywords["parameters"] = '{"threshold": float}'
    context.variables |= {
        "scores": values["scores"],
        "threshold": str(
            scores.DEFAULT_THRESHOLD if settings.threshold is None else settings.threshold
        ),
        "selection": indent_lines(lines),
        "box_format": f'"{order}", normalized={unit == "normalized"}',
        "fields": indent_lines(['"scores": scores[selected],', *fields], 2),
    }


def configure_segmentation(context: TemplateContext) -> None:
    layout = _add_handler(context)
    output = _find_mask_output(context, layout)
    axes = (output.shape or ())[layout.is_batched :]
    class_axis = None if len(axes) == 2 else 0 if layout.channel_axis == 1 else -1
    class_count = 1 if class_axis is None else axes[class_axis]
    classes = f"outputs[{format_literal(output.name)}]" + "[0]" * layout.is_batched
    if class_count != 1:
        classes += f".argmax({class_axis})"
    else:
        is_score = output.dtype.numpy.kind == "f"
        classes += "" if class_axis is None else f".squeeze({class_axis})"
        classes += f" > {_get_foreground_threshold(context, output)}" if is_score else ""
        class_count = 2 if is_score else -1
    lines = ['return {"mask": png.getvalue()}']
    if context.settings.labels:
        labels.add_label_map(context, output, class_count, default_first_class=0)
        lines = [
            "class_ids = np.unique(classes).astype(int).tolist()",
            "present_labels = {class_id: labels_by_class.get(class_id) for class_id in class_ids}",
            'return {"mask": png.getvalue(), "labels": present_labels}',
        ]
    context.options["outputs"] = [output.name]
    context.imports |= {"import io", IMPORT_NUMPY, "from PIL import Image"}
    context.variables |= {"classes": classes, "result": indent_lines(lines)}


def _add_handler(context: TemplateContext) -> ImageLayout:
    """Set `$handler`, which calls the model and the script's postprocess once for each image."""
    inputs = list(context.signature.inputs.values())
    is_numeric = len(inputs) == 1 and not inputs[0].dtype.is_string
    if not is_numeric or (layout := get_image_layout(inputs[0], Options())) is None:
        raise UsageError(
            "This template needs one numeric input with the shape of an image; the model takes "
            f"{', '.join(map(str, inputs))}. Export such an input, or use --template custom."
        )
    if inputs[0].dtype.numpy.kind != "f":
        context.options["pixels"] = "0-255"  # so that uint8 arrays are treated as images
    elif "pixels" not in context.settings.options:
        raise UsageError(
            f"The pixel scale of the float input {inputs[0]} is unknown. Pass --pixels."
        )
    variables = {"input": format_literal(inputs[0].name)}
    context.variables["handler"] = fill_template("per-image-handler", variables)
    return layout


def _find_detector_outputs(context: TemplateContext) -> dict[str, str]:
    """Return output names by role, matched by name or else by their order in --outputs."""
    outputs, requested = context.signature.outputs, context.settings.options.get("outputs")
    names = {}
    unmatched = [
        name
        for name in requested or outputs
        if not any(map(name.__contains__, _IGNORED_NAME_PARTS))
    ]
    for role in ("count", "scores", "classes", "boxes"):  # "num_boxes" is a count
        parts = _NAME_PARTS_BY_ROLE[role]
        matches = [name for name in unmatched if any(part in name.lower() for part in parts)]
        unmatched = [name for name in unmatched if name not in matches]
        if len(matches) == 1:
            names[role] = matches[0]
    if requested and len(names) < len(requested):
        names = dict(zip(_NAME_PARTS_BY_ROLE, requested, strict=False))
    names = {role: names[role] for role in _NAME_PARTS_BY_ROLE if role in names}
    if not _has_detection_shapes({role: outputs[name] for role, name in names.items()}):
        raise UsageError(
            "This template needs boxes of shape [..., 4], with one score and class for each, after "
            f"non-maximum suppression; the model returns {', '.join(map(str, outputs.values()))}. "
            "List them as --outputs BOXES,SCORES[,CLASSES[,COUNT]], or use --template custom."
        )
    return names


def _has_detection_shapes(specs: dict[str, TensorSpec]) -> bool:
    if {"boxes", "scores"} - specs.keys() or any(spec.dtype.is_string for spec in specs.values()):
        return False
    box_shape = specs["boxes"].shape
    shapes = [specs[role].shape for role in ("scores", "classes") if role in specs]
    return box_shape is None or (
        box_shape[-1:] in ((4,), (-1,))
        and all(not shape or len(shape) < len(box_shape) or shape[-1] == 1 for shape in shapes)
    )


def _find_mask_output(context: TemplateContext, layout: ImageLayout) -> TensorSpec:
    """Return the one output with a class, or a score for each class, at each pixel."""
    outputs = scores.list_outputs(context)
    masks = [spec for spec in outputs if len(spec.shape or ()) - layout.is_batched in (2, 3)]
    if len(masks) != 1:
        raise UsageError(
            "This template needs one output of shape [rows, height, width], with an optional class "
            f"axis; the model returns {', '.join(map(str, outputs))}. Select it with --outputs, or "
            "use --template custom."
        )
    return masks[0]


def _get_foreground_threshold(context: TemplateContext, output: TensorSpec) -> float:
    score_type = detect_score_type(context.model_directory, context.signature, output.name)
    activation = context.settings.activation
    if activation == "softmax" or (score_type is ScoreType.UNKNOWN and not activation):
        raise UsageError(
            f"{output} has one score for each pixel. Pass --activation sigmoid if they are logits, "
            "or --activation none if they are probabilities."
        )
    return 0.5 if score_type.is_probability or activation == "none" else 0

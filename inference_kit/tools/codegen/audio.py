"""Configures the audio template, for a model that takes waveforms."""

from inference_kit.errors import UsageError
from inference_kit.tools.codegen import labels, scores
from inference_kit.tools.codegen.context import IMPORT_NUMPY, TemplateContext

_PAD_SAMPLES = """\
    if len(samples) > {length}:
        seconds = len(samples) / {sample_rate}
        raise ik.BadRequest(f"The clip lasts {{seconds:g}} s; the model takes up to {seconds:g} s.")
    samples = np.pad(samples, (0, {length} - len(samples)))  # with silence
"""
_AVERAGE_FRAMES = "scores = scores.reshape(-1, scores.shape[-1]).mean(0)  # over frames, if any"
_REMOVE_BATCH_AXIS = """\
def postprocess(outputs):
    return {name: x[0] if x.shape[:1] == (1,) else x for name, x in outputs.items()}  # one row"""
_RETURN_OUTPUTS = "def postprocess(outputs):\n    return outputs"


def configure_audio(context: TemplateContext) -> None:
    if not (sample_rate := context.settings.sample_rate):
        raise UsageError("The audio template needs --sample-rate: the model's rate, such as 16000.")
    shape, time_axis = _find_time_axis(context)
    dimensions = ", ".join("-1" if axis == time_axis else "1" for axis in range(len(shape)))
    context.requirements += ["soundfile>=0.14", "soxr>=1.2"]
    context.keywords["request_inputs"] = '{"audio": bytes}'
    context.variables |= {
        "sample_rate": str(sample_rate),
        "pad": "",
        "waveform": f"samples.reshape({dimensions})" if len(shape) > 1 else "samples",
        "ranking": _REMOVE_BATCH_AXIS if time_axis else _RETURN_OUTPUTS,
    }
    if (length := shape[time_axis]) > 0:
        context.imports.add(IMPORT_NUMPY)
        context.variables["pad"] = _PAD_SAMPLES.format(
            length=length, sample_rate=sample_rate, seconds=length / sample_rate
        )
    if context.settings.has_ranking_flags:
        label_count = labels.count_labels(context)
        output = scores.select_output(
            context,
            lambda shape: len(shape) in (1, 2, 3) and shape[-1] != 1,
            "[..., classes]",
            is_preferred=lambda spec: scores.count_classes(spec) == label_count,
        )
        context.options["outputs"] = [output.name]
        scores.add_ranking(context, output, _AVERAGE_FRAMES)


def _find_time_axis(context: TemplateContext) -> tuple[tuple[int, ...], int]:
    """Return the input's shape and its time axis, between optional batch and channel axes."""
    inputs = list(context.signature.inputs.values())
    if len(inputs) == 1 and inputs[0].dtype.numpy.kind == "f":
        shape = inputs[0].shape or (-1,)
        axes = shape[:-1] if len(shape) > 1 and shape[-1] == 1 else shape
        if len(axes) == 1 or (len(axes) == 2 and axes[0] in (-1, 1)):
            return shape, len(axes) - 1
    raise UsageError(
        "This template needs one float input of shape [samples] or [rows, samples], with an "
        f"optional last axis of 1; the model takes {', '.join(map(str, inputs))}. For features "
        "such as spectrograms, use --template custom and ik.read_audio."
    )

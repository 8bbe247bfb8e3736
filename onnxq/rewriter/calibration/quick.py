"""The `quick` method: GPTQ in one pass over a little text.

It takes a tenth of the time of full calibration. Each weight is fitted to the float model's inputs,
so no second copy of the data runs through the quantized weights, and each block tries one grid.
"""

from collections.abc import Iterator, Sequence

from onnxq.data.made_up.texts import text_windows
from onnxq.data.windows import longest_window, token_samples
from onnxq.errors import InputError
from onnxq.files import PathLike
from onnxq.graph import Linear, Model, Use
from onnxq.model.generation_config import GenerationConfig
from onnxq.model.interface import Interface, Sample
from onnxq.model.tokenizer import load_tokenizer
from onnxq.model.vision_language import is_vision_language_part
from onnxq.quant.quantizer import scale_types
from onnxq.rewriter.calibration.fitting import stacked_rows, stage_moments
from onnxq.rewriter.calibration.samples import load_samples
from onnxq.rewriter.calibration.solving import Calibrated, fit_weights, uncalibrated
from onnxq.rewriter.calibration.stages import find_stages, why_not_calibrated
from onnxq.rewriter.plan import WeightJob
from onnxq.running.probing.graph_runner import GraphRunner
from onnxq.running.probing.pieces import cut_graph
from onnxq.running.probing.spilling import States
from onnxq.terminal import progress

_WINDOW = 256


def built_in_samples(model: Model, tokenizer: PathLike | None) -> list[Sample]:
    """The text that onnxq ships, in the model's tokens; or made-up images, for one that sees."""
    if is_vision_language_part(model):
        return load_samples(model, "self", tokenizer=tokenizer)
    interface, place = Interface(model.proto.graph), tokenizer or model.path
    if not place or not interface.tokens:
        raise InputError("the built-in text needs a model that reads text, and its tokenizer")
    positions = GenerationConfig([place]).context_length() or 0
    length = interface.text_inputs().fixed_length or _WINDOW
    if positions < 2 * _WINDOW:  # some configs count a few that no text may use
        length = min(length, longest_window(interface, GraphRunner(model).results))
    return list(token_samples(text_windows("fitting", load_tokenizer(place), length), interface))


def quickly_fitted(
    model: Model,
    jobs: Sequence[WeightJob],
    samples: Sequence[Sample],
    *,
    channel_scales: bool,
    provider: str,
) -> Iterator[Calibrated]:
    """Yield each job once, with its weight. The graph must stay unedited until the last."""
    owners = {use: job for job in jobs if (use := _fitted_use(job))}
    fitted = set(owners.values())
    yield from (uncalibrated(job) for job in jobs if job not in fitted)

    interface, stages = Interface(model.proto.graph), find_stages(model, owners)
    pieces = cut_graph(model, [[stage.input] for stage in stages], provider=provider)
    states = States([interface.feeds(sample) for sample in samples])
    with progress("Fitting the codes", len(stages)) as advance:
        for stage, piece in zip(stages, pieces, strict=True):
            states = states.after(piece.run)
            piece.close()
            readers = [owners[use] for use in stage.uses]
            moments = stage_moments(stage, samples, states, hold_out=False)
            rows = stacked_rows(readers, stage.uses[0].k)
            types = [scale_types(job.weight.values(), [job.format])[job.format] for job in readers]
            yield from fit_weights(readers, rows, moments, types, channel_scales, quick=True)
            advance(1)


def _fitted_use(job: WeightJob) -> Use | None:
    """Its one MatMul, unless it is an 8-bit table, whose lookups want the nearest codes."""
    matmuls = [use for use in job.uses if isinstance(use, Linear)]
    if len(matmuls) != 1 or why_not_calibrated(matmuls[0]):
        return None
    return None if job.format.is_fine and len(job.uses) > 1 else matmuls[0]

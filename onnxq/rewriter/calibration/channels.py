"""The `auto` method: find which input channels are large, from a few random tokens.

In a causal model, random tokens show that as well as text does. They say little of how channels go
together, so there is no GPTQ here: each block's grid favours its large channels, and a norm's gain,
where the MatMul applies it anyway, takes channel scales. Encoders gain next to nothing, and some
lose, so they are left out.
"""

from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np

from onnxq.analysis.weights import find_weights
from onnxq.data.made_up.texts import random_windows
from onnxq.data.windows import token_samples
from onnxq.errors import InputError
from onnxq.graph import Lookup, Model, Use
from onnxq.model.interface import Interface, Sample
from onnxq.model.vision_language import decoder_sample, vision_language_bundle
from onnxq.quant.gptq import Factors, channel_scales, row_sample
from onnxq.rewriter.calibration.stages import Stage, find_stages, operand
from onnxq.rewriter.plan import WeightJob
from onnxq.rewriter.plan.records import needs_matrix
from onnxq.running.probing.graph_runner import GraphRunner
from onnxq.running.probing.pieces import Values, cut_graph
from onnxq.running.probing.sessions import widened
from onnxq.terminal import progress
from onnxq.threads import in_parallel

_TEXTS, _LENGTH = 2, 128
_FLOOR = 0.1  # of the mean, for channels that these tokens happen to leave idle
_SAMPLED_ROWS = 256
_SAME = 0.02  # a relative difference that rounding, even in float16, stays under


class Channels(NamedTuple):
    costs: np.ndarray | None  # [K]: of an error in each column of the weight, once that is scaled
    input_scale: np.ndarray | None


def weigh_channels(
    model: Model, jobs: Sequence[WeightJob], scalable: Container[WeightJob], provider: str
) -> dict[WeightJob, Channels]:
    """For weights of one MatMul each; nothing for an encoder. A failed run raises InputError."""
    owners: dict[Use, WeightJob] = {job.uses[0]: job for job in jobs}
    stages = find_stages(model, owners)
    energies, looks_ahead = _trial(model, stages, provider)
    if looks_ahead:
        return {}
    found: dict[WeightJob, Channels] = {}
    for stage, energy in zip(stages, energies, strict=True):
        if not np.isfinite(energy).all():
            raise InputError(f"'{stage.input.name}' reaches NaN or infinity on random tokens")
        costs = energy / (energy.mean() or 1.0) + _FLOOR
        readers = [owners[use] for use in stage.uses]
        channels = Channels(costs, None)
        if all(job in scalable for job in readers):
            channels = _scaled(readers, costs)
        found |= dict.fromkeys(readers, channels)
    return found


def _scaled(jobs: list[WeightJob], costs: np.ndarray) -> Channels:
    rows = np.concatenate([row_sample(job.weight.values(), _SAMPLED_ROWS) for job in jobs])
    if not np.isfinite(rows).all():  # quantizing will name the weight
        return Channels(costs, None)
    input_scale = (1 / channel_scales(rows, Factors.independent(costs))).astype(np.float16)
    return Channels(costs * np.square(input_scale, dtype=np.float64), input_scale)


def _trial(model: Model, stages: list[Stage], provider: str) -> tuple[list[np.ndarray], bool]:
    """The sum of squares of each stage's input channels, and whether the model looks ahead.

    Weights are fed from their files, and a table is read only where a token is, to spare memory.
    """
    interface = Interface(model.proto.graph)
    bundle = vision_language_bundle(model)
    samples = _embedded_samples(bundle.entry, interface) if bundle else _random_samples(interface)
    uses = [use for weight in find_weights(model) if not weight.reason for use in weight.uses]
    uses = [use for use in uses if use.node.graph is model.graph]
    lookups = [use for use in uses if isinstance(use, Lookup) and not needs_matrix(use)]
    position = {node: index for index, node in enumerate(model.graph.nodes)}

    def place(stop: Lookup | Stage) -> int:
        return position[stop.node if isinstance(stop, Lookup) else stop.uses[0].node]

    stops: list[Lookup | Stage] = [*lookups, *stages]
    stops.sort(key=place)
    pieces = cut_graph(
        model,
        [[stop.input] for stop in stops],
        {operand(use) for use in uses},
        provider,
        supplied=[[stop.output] if isinstance(stop, Lookup) else [] for stop in stops],
    )
    states: list[Values] = [interface.feeds(sample) for sample in samples]
    energies, looks_ahead = [], False
    with progress("Weighing channels", len(stops)) as advance:
        for stop, piece in zip(stops, pieces, strict=True):
            states = in_parallel(piece.run, states)
            piece.close()
            if isinstance(stop, Lookup):
                states = [{**state, stop.output.name: _looked_up(stop, state)} for state in states]
            else:
                *texts, variant = map(stop.rows, states, samples)
                looks_ahead |= _differ(texts[0][:1], variant[:1])
                rows = np.concatenate(texts)
                energies.append(np.einsum("ij,ij->j", rows, rows, dtype=np.float64))
            advance(1)
    return energies, looks_ahead


@np.errstate(all="ignore")
def _differ(first: np.ndarray, second: np.ndarray) -> bool:
    return bool(np.linalg.norm(first - second) > _SAME * np.linalg.norm(first))


def _looked_up(use: Lookup, values: Values) -> np.ndarray:
    try:
        return widened(use.weight.values()[values[use.input.name]].astype(use.dtype))
    except IndexError:
        raise InputError(f"'{use.weight.name}' has too few rows for {_LENGTH} tokens") from None


def _embedded_samples(embedding: Model, decoder: Interface) -> list[Sample]:
    runner = GraphRunner(embedding)
    name, texts = runner.interface.results[0], _random_samples(runner.interface)
    return [decoder_sample(decoder, text, runner.results(text)[name]) for text in texts]


def _random_samples(interface: Interface) -> list[Sample]:
    """The last sample is a short variant of the first, with only its first token the same."""
    length = min(interface.text_inputs().fixed_length or _LENGTH, _LENGTH)
    if not interface.vocabulary:
        raise InputError("its tokens are not looked up in a table")
    texts = random_windows(interface.vocabulary, length, _TEXTS)
    variant = np.append(texts[0][:1], texts[1][1:2])
    return [*token_samples(texts, interface), *token_samples([variant], interface)]

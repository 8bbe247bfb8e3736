"""Even out the input channels of the integer MatMuls, whose activations have one scale a token.

A few channels of a norm's output are often many times the rest, and would take most of the 8 bits.
Each is divided by the root of its excess, and the weight's column multiplied by that, so that the
two share the difficulty. The same channels are large whatever the input, so made-up ones will do.
"""

from collections.abc import Sequence
from itertools import islice

import numpy as np

from onnxq.data.made_up.samples import made_up_arrays
from onnxq.data.made_up.texts import random_windows
from onnxq.data.windows import token_samples
from onnxq.graph import Model, Use
from onnxq.model.interface import Interface, Sample
from onnxq.rewriter.calibration.channels import Channels
from onnxq.rewriter.calibration.stages import find_stages
from onnxq.rewriter.plan import WeightJob
from onnxq.running.probing.pieces import Values, cut_graph

_TEXTS, _LENGTH = 4, 64
# Over the median channel. Under the least, the Mul that applies the scales is not worth its time.
_LEAST_EXCESS, _MOST_EXCESS = 2, 1024


def smoothed_channels(
    model: Model, jobs: Sequence[WeightJob], provider: str
) -> dict[WeightJob, Channels]:
    """For those of the weights, of one MatMul each, that gain. A failed run raises InputError."""
    owners: dict[Use, WeightJob] = {job.uses[0]: job for job in jobs}
    interface, stages = Interface(model.proto.graph), find_stages(model, owners)
    samples = _samples(model, interface)
    states: list[Values] = [interface.feeds(sample) for sample in samples]
    pieces = cut_graph(model, [[stage.input] for stage in stages], provider=provider)
    found: dict[WeightJob, Channels] = {}
    for stage, piece in zip(stages, pieces, strict=True):
        states = [piece.run(state) for state in states]
        piece.close()
        rows = np.concatenate(list(map(stage.rows, states, samples)))
        if (scale := _input_scale(np.abs(rows).max(axis=0, initial=0))) is not None:
            found |= {owners[use]: Channels(None, scale) for use in stage.uses}
    return found


def _input_scale(peaks: np.ndarray) -> np.ndarray | None:
    usual = np.median(peaks)
    if not (np.isfinite(peaks).all() and peaks.max() >= _LEAST_EXCESS * usual > 0):
        return None
    return (np.clip(peaks / usual, 1, _MOST_EXCESS) ** -0.5).astype(np.float16)


def _samples(model: Model, interface: Interface) -> list[Sample]:
    tokens = interface.tokens
    if tokens and not tokens.others and interface.vocabulary:
        texts = random_windows(interface.vocabulary, tokens.fixed_length or _LENGTH, _TEXTS)
        return list(token_samples(texts, interface))
    return list(islice(made_up_arrays(interface, [model.path] if model.path else []).samples, 1))

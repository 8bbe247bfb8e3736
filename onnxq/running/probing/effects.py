"""Measure what one change in the middle of a model does to its output."""

from collections.abc import Iterable, Sequence

from onnxq.running.interface import IDS, MASK, Interface, Sample, real_rows
from onnxq.running.probing.metrics import Difference, Divergence
from onnxq.running.probing.pieces import Values

_PROBE_LENGTH = 128


def probe_samples(samples: Iterable[Sample], interface: Interface, count: int) -> list[Sample]:
    """Samples worth `count` short windows. Every site reruns them, so they must be cheap."""
    tokens = interface.tokens
    probes, rows = [], 0
    for sample in samples:
        if tokens and not tokens.fixed_length and sample.keys() <= {IDS, MASK}:
            sample = {key: array[:, :_PROBE_LENGTH] for key, array in sample.items()}
        probes.append(sample)
        rows += sample[IDS].size if IDS in sample else _PROBE_LENGTH
        if rows >= count * _PROBE_LENGTH:
            break
    return probes


def output_loss(
    interface: Interface,
    samples: Sequence[Sample],
    expected: Sequence[Values],
    actual: Iterable[Values],
) -> float:
    """KL for a model with logits; otherwise the sum of its outputs' squared relative errors."""
    divergence = Divergence()
    differences = {name: Difference() for name in expected[0]}
    logits = interface.logits_name(expected[0])
    for sample, first, second in zip(samples, expected, actual, strict=True):
        for name in [logits] if logits else differences:
            total = divergence if logits else differences[name]
            total.add(real_rows(first[name], sample), real_rows(second[name], sample))
    return divergence.kl if logits else sum(d.relative_error**2 for d in differences.values())

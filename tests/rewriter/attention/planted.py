"""Plant an attention, change one thing in it, and hold the rewrite to the float graph.

For a long run: python -m tests.rewriter.attention.planted FIRST_SEED COUNT
"""

import itertools
import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime

from tests import graphs
from tests.rewriter.attention import forms
from tests.rewriter.planted.mutations import lengths_around, mutate

LOWEST = float(np.finfo(np.float32).min)
OTHER_QUIRKS = ("longrope", "halves_part", "temperature", "triangle")
_MOST_LENGTHS = 6
QUIET = onnxruntime.RunOptions()
QUIET.log_severity_level = 4  # many runs are meant to fail


def draw(seed):
    """A form in float32, with its masks and angles spelled in more ways than `forms.draw` has."""
    random = np.random.default_rng([seed, 1])

    def pick(*options):
        return options[random.integers(len(options))]

    form = forms.draw(seed + (seed % 6 == 5 and pick(0, 1, 1)))  # fewer GroupQueryAttentions
    return replace(
        form,
        dtype=np.float32,
        opset=max(form.opset, 14),
        low=pick(-3e4, -1e9, LOWEST, -np.inf),
        triangle=pick("ages", "ages", "trilu", "joined", "table"),
        real=pick("nonzero", "one", "positive", "gathered", "arithmetic"),
        angles=pick(form.angles, form.angles, "wide_table"),
        quirk=pick("", "", pick(*forms.MASK_QUIRKS), pick(*OTHER_QUIRKS)),
        sinks=pick("", "", "", "last", "first", "shifted"),
    )


def masks(total, random):
    """Whole, padded in every way, with a row of padding alone, and with other values than 1."""
    slot = np.arange(total)
    padded = np.stack([slot >= total // 3, slot < total - total // 3, random.random(total) < 0.7])
    yield np.ones((1, total), np.int64)
    if total == 3:
        yield np.ones((0, total), np.int64)
    yield np.vstack([padded, slot < 0]).astype(np.int64)
    yield np.stack([1 + 3 * slot // max(total, 1), random.integers(-1, 4, total)])


def trials(form, lengths, random):
    """Feeds for prompts and for steps."""
    for total in lengths:
        counts = {total, min(total, 1), min(total, 3), 0} if form.cache else {total}
        for mask, tokens in itertools.product(masks(total, random), sorted(counts)):
            # GroupQueryAttention counts the ones, and leaves unused slots as they happen to be.
            if form.core != "gqa" or (tokens and mask.size and (mask == 1).all()):
                yield forms.feeds(form, mask, tokens, seed=total)


def answers(form, original, lengths, random):
    """Feeds, with the float graph's outputs, for the trials that it can run."""
    watched = onnx.ModelProto()
    watched.CopyFrom(original)
    count = len(original.graph.output)
    # ONNX Runtime's attention nodes may hide the NaN that a mutated norm gives them.
    roots = {node.output[0] for node in original.graph.node if node.op_type == "Sqrt"}
    roots -= {port.name for port in original.graph.output}
    watched.graph.output.extend(onnx.ValueInfoProto(name=name) for name in roots)
    session = graphs.session(watched, level=graphs.LEVELS[0], quiet=True)
    for feeds in trials(form, lengths, random):
        try:
            outputs = session.run(None, feeds, QUIET)
        except Exception:  # such as past the end of a table
            continue
        if not any(np.isnan(root).any() for root in outputs[count:]):
            yield feeds, outputs[:count]


def compare(form, original, answers, tolerance=2e-3):
    """The summary's entries for attention. Fails if a result differs from the float graph's."""
    summary = graphs.rewrite(original, bits=4, check=False, **graphs.LOSSLESS)
    kernel = graphs.session(summary.model, library=True, level=graphs.LEVELS[0])
    body = graphs.session(summary.model)
    takes_padding = any("padding" in entry["features"] for entry in summary["attention"])
    for feeds, expected in answers:
        mask, tokens = feeds["attention_mask"], feeds["x"].shape[1]
        for session in (kernel, body):
            try:
                actual = session.run(None, feeds, QUIET)
            except Exception as error:
                assert "may hold only 0 and 1" in str(error), error
                assert not np.isin(mask, (0, 1)).all()
                continue
            assert [a.shape for a in actual] == [e.shape for e in expected]
            for index, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
                if index == 0 and takes_padding:  # padding that sees nothing gets zeros
                    is_real = _is_real(form, mask[:, mask.shape[1] - tokens :])
                    got, wanted = got[is_real], wanted[is_real]
                assert_alike(got, wanted, tolerance, f"output {index}, {tokens} of {mask.tolist()}")
    return summary["attention"]


def _is_real(form, flags):
    return flags != 0 if form.real in ("nonzero", "gathered") else flags == 1


def assert_alike(got, wanted, tolerance, what):
    """Wherever the float graph has an answer."""
    is_finite = np.isfinite(wanted)
    got, wanted = got[is_finite].astype(np.float64), wanted[is_finite].astype(np.float64)
    error, size = (np.abs(values).max(initial=0) for values in (got - wanted, wanted))
    assert error <= tolerance * max(size, 1), f"off by {error:.2g} of {size:.2g} in {what}"


def check(seed):
    """What became of one mutant: its attention is fused, biased or left, or it never ran."""
    random, form = np.random.default_rng(seed), draw(seed)
    model, change = mutate(forms.build(form), random)
    lengths = lengths_around(model, most=140)
    lengths = [*random.permutation(lengths)[:_MOST_LENGTHS], 3, 2 * max(lengths) // 3 + 1]
    try:
        known = list(answers(form, model, lengths, random))
    except Exception:  # it does not load
        known = []
    if not any(feeds["x"].size for feeds, _ in known):
        return "invalid"
    # The op does not round where a graph casts to a narrower float and back.
    tolerance = 2e-2 if "Cast through" in change else 2e-3
    try:
        entries = compare(form, model, known, tolerance)
    except Exception as error:
        raise AssertionError(f"seed {seed}: {change}: {str(error)[:300]}\n{form}") from error
    if not any(entry["op"] for entry in entries):
        return "left"
    return "biased" if "bias" in entries[0]["features"] else "fused"


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    outcomes = Counter()
    for seed in range(first, first + count):
        try:
            outcomes[check(seed)] += 1
        except AssertionError as failure:
            outcomes["wrong"] += 1
            print(failure, flush=True)
    print(dict(outcomes))
    sys.exit(bool(outcomes["wrong"]))

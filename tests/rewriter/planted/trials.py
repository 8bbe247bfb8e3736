"""Rewrite a planted graph and its mutants, and compare each with its float graph.

For a long run: python -m tests.rewriter.planted.trials FIRST_SEED COUNT
"""

import sys
from collections import Counter

import numpy as np
import onnxruntime

from tests import graphs
from tests.rewriter.planted.mutations import lengths_around, mutate
from tests.rewriter.planted.patterns import BLOCKS, WIDTH, Planter

MUTANTS = 6  # of each graph
_SIZES = (1, 8, 40, 3e3, 1e6)  # of the input's values
_ROUNDING = {"sites": "weights,linear_in", "act_bits": 16, "act_group": 24}
_NUDGES = 16


def trial(seed):
    """Raises AssertionError at a fault. Returns counts of what was fused and compared."""
    rng = np.random.default_rng(seed)
    planter = Planter(rng)
    blocks = [BLOCKS[seed % len(BLOCKS)], *(planter.pick(BLOCKS) for _ in range(rng.integers(2)))]
    planted = planter.model(blocks)
    options = {"bits": 4, "target": planter.pick(["onnxq"] * 4 + ["ort", "qdq"]), **graphs.LOSSLESS}
    if planter.chance(0.1) and "gathered_experts" not in blocks:  # which may have no linear
        options |= _ROUNDING
    tolerance = 1e-4 if planter.is_exact and "sites" not in options else 5e-4
    tolerance = 4e-3 if planter.dtype == np.float16 else tolerance

    counts = Counter()
    variants = [(planted, "as planted"), *(mutate(planted, rng) for _ in range(MUTANTS))]
    for model, change in variants:
        try:
            fusions, compared = _compare(model, planter, options, tolerance)
        except Exception as error:
            raise AssertionError(f"seed {seed}, {change}, {options}: {error!r}") from error
        counts.update(fusions, inputs=compared, graphs=int(compared > 0))
        if model is planted:
            assert compared, f"seed {seed}: the planted graph does not run"
            missed = planter.expected - Counter(fusions)
            fuses = options["target"] == "onnxq" and "sites" not in options
            assert not (fuses and missed), f"seed {seed}: {missed} did not fuse"
    return counts


def _compare(model, planter, options, tolerance):
    """What was fused, and on how many inputs the results agreed."""
    try:
        original = _session(model)
    except Exception:  # ONNX Runtime's errors have no common base
        return {}, 0
    cases = list(_float_results(original, _inputs(model, planter)))
    if not cases:
        return {}, 0
    summary = graphs.rewrite(model, check=False, **options)  # the check would undo a wrong fusion
    for library in {False, options["target"] == "onnxq"}:
        rewritten = _session(summary.model, library)
        for feeds, expected in cases:
            actual = rewritten.run(None, feeds)
            where = f"library={library}, shape {feeds['x'].shape}, size {_norm(feeds['x']):.0e}"
            assert [y.shape for y in actual] == [y.shape for y in expected], where
            errors = _errors(actual, expected)
            if not np.all(errors <= tolerance):
                allowed = tolerance + 3 * _effect_of_nudges(original, feeds, expected, tolerance)
                assert np.all(errors <= allowed), f"{where}: errors {errors}, not {allowed}"
    return summary["fusions"], len(cases)


def _float_results(session, inputs):
    """The inputs that the float graph takes, with their results."""
    for feeds in inputs:
        try:
            expected = session.run(None, feeds)
        except Exception:
            continue
        # The CPU provider works in float32, and so hides that a float16 graph overflows inside.
        largest = 2e3 if feeds["x"].dtype == np.float16 else 1e30
        if all(np.all(np.abs(y) < largest) for y in expected):
            yield feeds, expected


def _effect_of_nudges(session, feeds, expected, size):
    """A mutant may be ill-conditioned or round its values, which magnifies any slight error."""
    x = feeds["x"]
    nudges = 1 + np.random.default_rng(0).standard_normal((_NUDGES, *x.shape)) * size / 2
    nudged = (session.run(None, feeds | {"x": (x * nudge).astype(x.dtype)}) for nudge in nudges)
    return np.nanmax([_errors(outputs, expected) for outputs in nudged], axis=0)


def _inputs(model, planter):
    lengths = lengths_around(model, most=140)
    sizes = [size for size in _SIZES if planter.dtype == np.float32 or size < 10]
    shapes = [(2, 0), (0, 3), (1, 1), (2, lengths[-1])]
    shapes += [(planter.pick([1, 3]), planter.pick(lengths)) for _ in sizes]
    for shape, size in zip(shapes, [1, 1, 1, 1, *sizes], strict=True):
        x = planter.rng.standard_normal((*shape[-len(planter.leading) :], WIDTH)) * size
        yield {"x": x.astype(planter.dtype), "flag": np.array(True)}


def _session(model, library=False):
    """Unoptimized, because ONNX Runtime's own fusions are fooled by some mutants."""
    return graphs.session(model, library=library, level=graphs.LEVELS[0], quiet=True)


def _norm(array):
    return np.linalg.norm(array.astype(np.float64))


def _errors(actual, expected):
    pairs = zip(actual, expected, strict=True)
    with np.errstate(invalid="ignore"):
        return np.array([_norm(a.astype(np.float64) - e) / (_norm(e) or 1) for a, e in pairs])


def main(first, count):
    onnxruntime.set_default_logger_severity(4)
    totals = Counter()
    for seed in range(first, first + count):
        try:
            totals += trial(seed)
        except AssertionError as fault:
            totals["faults"] += 1
            print(str(fault)[:600], flush=True)
    print(dict(totals))
    return int(totals["faults"] > 0)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))

"""The default method, on a model that is large enough for it only by a patch."""

import sys

import ml_dtypes
import numpy as np
import pytest

import onnxq
from onnxq.rewriter import automatic
from tests.graphs import TARGETS, parsed, square_product

pytestmark = pytest.mark.filterwarnings("error::onnxq.OnnxqWarning", "ignore:TensorRT")


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    monkeypatch.setattr(automatic, "_FEWEST_WEIGHTS", 0)


def language_model(dtype=np.float32, positions=512, mixing="Identity(h)"):
    """Some channels of its embedding are large, which no later weight shows."""
    random = np.random.default_rng(0)
    shapes = {"table": (256, 64), "places": (positions, 64), "up": (64, 96), "head": (96, 256)}
    arrays = {name: random.standard_normal(shape) / 8 for name, shape in shapes.items()}
    arrays["table"][:, ::16] *= 30
    arrays["gain"] = random.uniform(0.5, 1.5, 64)
    return parsed(
        f"""(int64[b, t] input_ids) => (float[b, t, 256] logits) {{
            s = Shape(input_ids) t = Gather(s, one) at = Range(zero, t, one)
            e = Gather(table, input_ids) p = Gather(places, at) h = Add(e, p)
            m = {mixing} n = LayerNormalization(m, gain) a = MatMul(n, up) r = Relu(a)
            z = MatMul(r, head) logits = Cast<to=1>(z) }}""",
        one=1,
        zero=0,
        **{name: array.astype(dtype) for name, array in arrays.items()},
    )


def error(model, summary):
    return onnxq.compare(model, summary.model, windows=1)["relative_error"]


def ops(summary):
    return [node.op_type for node in summary.model.graph.node]


def tensors(summary):
    return list(summary.model.graph.initializer)


@pytest.mark.parametrize("target", TARGETS)
def test_the_default_loses_less_than_search_with_the_same_nodes(target):
    model = language_model()
    default, search = (onnxq.rewrite(model, target=target, method=m) for m in (None, "search"))
    assert error(model, default) < (0.6 if target == "onnxq" else 0.9) * error(model, search)
    assert ops(default) == ops(search)
    assert "random tokens" in default["steps"][0] and search["steps"] == []


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_narrow_float_type_gains_too(dtype):
    model = language_model(dtype=dtype)
    default, search = (onnxq.rewrite(model, method=method) for method in (None, "search"))
    assert error(model, default) < 0.6 * error(model, search)


def test_without_channel_scales_the_gain_stays():
    model = language_model()
    gain = next(tensor.raw_data for tensor in model.graph.initializer if tensor.name == "gain")
    for wanted in (True, False):
        summary = onnxq.rewrite(model, channel_scales=wanted)
        assert (gain in [tensor.raw_data for tensor in tensors(summary)]) != wanted


def test_without_onnx_runtime_it_searches_and_says_so(monkeypatch):
    expected = onnxq.rewrite(language_model(), method="search")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    summary = onnxq.rewrite(language_model())
    assert tensors(summary) == tensors(expected)
    assert "With ONNX Runtime installed" in summary["steps"][0]


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (language_model(positions=32), "'places' has too few rows"),
        (square_product(), "alone."),
        (language_model(mixing="CumSum<reverse=1>(h, one)"), "alone."),
    ],
    ids=["it fails to run", "it reads no tokens", "it looks ahead"],
)
def test_where_tokens_tell_nothing_it_searches_and_says_so(model, words):
    summary = onnxq.rewrite(model)
    assert tensors(summary) == tensors(onnxq.rewrite(model, method="search"))
    assert words in summary["steps"][0]

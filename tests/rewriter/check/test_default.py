"""The default is INT4 where that is good enough, and a limit gives the smallest file within it."""

import json
import shutil
import sys

import numpy as np
import onnx
import pytest

import onnxq
from onnxq import cli
from onnxq.errors import CheckFailed
from onnxq.graph import load
from onnxq.rewriter.check import checking, floors
from tests import graphs
from tests.encoder_decoders.models import exported
from tests.graphs import normal, parsed

pytestmark = pytest.mark.usefixtures("checked")


def uneven(dtype=np.float32):
    """An embedder of three branches, of which `loud` makes nearly all of the output."""
    kind = "float16" if dtype == np.float16 else "float"
    sizes = {"loud": 1, "soft": 0.02, "faint": 0.01}
    return parsed(
        f"""({kind}[n, 64] x) => ({kind}[n, 256] embedding) {{
        p = Sin(x) q = Cos(x) a = MatMul(x, loud) b = MatMul(p, soft) c = MatMul(q, faint)
        d = Sum(a, b, c) e = Sin(d) embedding = Tanh(e) }}""",
        **{n: (normal(64, 256, seed=len(n)) * size / 4).astype(dtype) for n, size in sizes.items()},
    )


def bits(summary):
    return {weight["name"]: weight["bits"] for weight in summary["weights"]}


def recipe_of(summary, path):
    path.write_text({e.key: e.value for e in summary.model.metadata_props}["onnxq.settings"])
    return path


def graph_of(summary):
    return summary.model.graph.SerializeToString()


def test_a_model_that_passes_at_once_is_plain_int4():
    model = graphs.square_product()
    summary = onnxq.rewrite(model)
    assert graph_of(summary) == graph_of(onnxq.rewrite(model, bits=4, check=False))
    assert summary["check"]["meets_floor"] and summary["check"]["plain_int4"] is None


@pytest.mark.parametrize(
    ("target", "dtype", "wide"),
    [("onnxq", "f", (5, 6)), ("onnxq", "e", (8,)), ("ort", "f", (8,)), ("qdq", "f", (8,))],
)
def test_bits_go_where_they_pay_in_widths_that_are_fast(target, dtype, wide, tmp_path):
    model = uneven(np.dtype(dtype))
    summary = onnxq.rewrite(model, target=target)
    assert bits(summary)["loud"] in wide and bits(summary)["soft"] == bits(summary)["faint"] == 4
    inputs = {"x": normal(200, 64, seed=9, dtype=dtype)}
    assert onnxq.compare(model, summary.model, inputs=inputs)["pooled_cosine"] > 0.995
    assert summary["check"]["plain_int4"] < 0.995
    again = onnxq.rewrite(model, recipe=recipe_of(summary, tmp_path / "r.toml"))
    assert again.model == summary.model == onnxq.rewrite(model, target=target).model


@pytest.mark.parametrize("options", [{"bits": 4}, {"block_size": 64}, {"method": "rtn"}, {}])
def test_a_format_or_a_recipe_is_obeyed(options, tmp_path):
    (tmp_path / "old.toml").write_text('version = 1\ntarget = "onnxq"\n')
    summary = onnxq.rewrite(uneven(), **options or {"recipe": tmp_path / "old.toml"})
    assert set(bits(summary).values()) == {4} and not summary["check"]["meets_floor"]


def test_a_fragile_conv_stays_in_float():
    gains, first = np.ones((1, 32, 1, 1), np.float32), normal(32, 32, 1, 1) / 6
    gains[0, 0], first[:, 0] = 0, 9  # one large weight in each row coarsens the rest
    model = parsed(
        """(float[n, 3, 32, 32] pixels) => (float[n, 64, 32, 32] y) {
        a = Conv(pixels, stem) b = Mul(a, gains) c = Conv(b, first) y = Conv(c, second) }""",
        stem=normal(32, 3, 1, 1),
        gains=gains,
        first=first,
        second=normal(64, 32, 1, 1),
    )
    summary = onnxq.rewrite(model)
    assert summary["check"]["data"] == "made-up images" and not summary["check"]["retreats"]
    assert bits(summary) == {"second": 8}
    assert not any("cache" in line or "--calibration" in line for line in summary["advice"])


def test_a_language_model_is_fitted_to_built_in_text(tied_llama, texts, tmp_path, monkeypatch):
    plain = onnxq.rewrite(tied_llama, tmp_path / "plain.onnx", bits=4)
    demanding = floors.LANGUAGE_MODEL.floor, "max_kl", plain["check"]["kl"] * 0.6
    monkeypatch.setitem(*demanding)
    summary = onnxq.rewrite(tied_llama, tmp_path / "a" / "m.onnx")
    assert summary["check"]["meets_floor"] and "built-in text" in " ".join(summary["steps"])
    before, after = (
        onnxq.compare(tied_llama, s["output"], text=texts[1]) for s in (plain, summary)
    )
    assert after["kl"] < 0.8 * before["kl"]
    recipe = recipe_of(summary, tmp_path / "r.toml")
    assert (
        onnxq.rewrite(tied_llama, tmp_path / "b" / "m.onnx", recipe=recipe).model == summary.model
    )


def test_a_tighter_limit_gives_a_larger_file_that_holds_it(tmp_path):
    model, sizes = uneven(), []
    np.savez(tmp_path / "data.npz", x=normal(1000, 64))
    for limit in (0.9, 0.995, 0.9995):
        summary = onnxq.rewrite(model, min_cosine=limit, calibration=tmp_path / "data.npz")
        assert summary["check"]["data"] == "held-out calibration data"
        fresh = {"x": normal(500, 64, seed=9)}
        assert onnxq.compare(model, summary.model, inputs=fresh, min_cosine=limit)["passed"]
        sizes.append(summary["bits_per_weight"])
    assert sizes == sorted(set(sizes)) and sizes[0] < 4


@pytest.mark.filterwarnings("ignore::onnxq.OnnxqWarning")
def test_a_limits_recipe_makes_the_same_file(llama, texts, tmp_path):
    options = {"calibration": texts[0], "blend": False}
    summary = onnxq.rewrite(llama, tmp_path / "a" / "m.onnx", max_kl=0.002, **options)
    again = onnxq.rewrite(llama, tmp_path / "b" / "m.onnx", recipe=summary["recipe"])
    assert summary["check"]["kl"] <= 0.002 and again.model == summary.model


def test_a_limit_that_cannot_be_held_writes_nothing(tmp_path):
    with pytest.raises(CheckFailed, match=r"widest formats, in .* the cosine is 0\.999"):
        onnxq.rewrite(uneven(), tmp_path / "m.onnx", min_cosine=0.99999999)
    with pytest.raises(CheckFailed, match="over --max-size"):
        onnxq.rewrite(uneven(), tmp_path / "m.onnx", min_cosine=0.999, max_size="20kB")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"max_kl": 0.1}, "outputs logits"),
        ({"min_cosine": 0.9, "check": False}, "--no-check"),
        ({"min_cosine": float("nan")}, "NaN"),
        ({"min_cosine": 95}, "at most 1"),
    ],
)
def test_a_limit_that_cannot_be_judged_is_refused(options, said):
    with pytest.raises(onnxq.InputError, match=said):
        onnxq.rewrite(uneven(), **options)


@pytest.mark.parametrize("cause", ["--no-check", "not installed", "fails on random inputs"])
def test_what_is_not_checked_says_so_and_gets_safe_widths(cause, monkeypatch):
    model = uneven()
    if cause == "not installed":
        monkeypatch.setitem(sys.modules, "onnxruntime", None)
    elif cause != "--no-check":
        model.graph.node[0].domain = model.opset_import.add(domain="other", version=1).domain
    for target, width in (("onnxq", 6), ("ort", 8)):
        summary = onnxq.rewrite(model, target=target, check=cause != "--no-check")
        assert not summary["check"]["checked"] and cause in summary["check"]["reason"]
        assert set(bits(summary).values()) == {width}
    assert set(bits(onnxq.rewrite(model, bits=4, check=cause != "--no-check")).values()) == {4}


def test_the_summary_leads_with_size_and_loss(llama, tmp_path, capsys):
    shutil.copytree(llama.parent, tmp_path, dirs_exist_ok=True)
    for flags in ([], ["--json"]):
        with pytest.raises(SystemExit):
            cli.main(["rewrite", str(tmp_path / llama.name), *flags])
    text, _, rest = capsys.readouterr().out.partition("\n{")
    size, loss = text.splitlines()[:2]
    kl = json.loads("{" + rest)["check"]["kl"]
    assert size.startswith("Size: ") and loss.startswith(f"Loss: KL {kl:.4g} on built-in text")


def test_a_folder_is_checked_through_all_of_its_graphs(tmp_path, monkeypatch):
    folder, _ = exported("t5", tmp_path / "t5")
    plain = onnxq.rewrite(folder, tmp_path / "plain", bits=4)["check"]
    assert plain["kind"] == "encoder-decoder" and plain["kl"] > 0
    monkeypatch.setitem(floors.ENCODER_DECODER.floor, "max_kl", plain["kl"] / 4)
    assert onnxq.rewrite(folder, tmp_path / "wide")["check"]["kl"] <= plain["kl"] / 4

    def negate_later_steps(draft):
        bundle = opened(draft)
        onnx_file = tmp_path / "broken.onnx"
        later = onnx.load(bundle.graphs["decoder_with_past_model"].path)
        next(n for n in later.graph.node if "logits" in n.output).output[0] = "sound"
        later.graph.node.append(onnx.helper.make_node("Neg", ["sound"], ["logits"]))
        onnx.save(later, onnx_file)
        return type(bundle)({**bundle.graphs, "decoder_with_past_model": load(onnx_file)}, None)

    opened = checking.Draft.open
    monkeypatch.setattr(checking.Draft, "open", negate_later_steps)
    with pytest.raises(CheckFailed, match="far off"):
        onnxq.rewrite(folder, tmp_path / "broken", bits=8)

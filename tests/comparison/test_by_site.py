import errno
import html
import os
import re
from html.parser import HTMLParser

import numpy as np
import onnx
import pytest

import onnxq
from onnxq.cli import main
from tests.graphs import parsed, square_product
from tests.samples import correlated


def by_label(result):
    return {(site["site"], site["layer"]): site for site in result["sites"]}


def test_own_and_accumulated_error_are_what_numpy_finds():
    first, second = (correlated(64, seed=seed) for seed in (1, 2))
    text = "(float[n, 64] x) => (float[n, 64] y) { h = MatMul(x, a) r = Relu(h) y = MatMul(r, b) }"
    model, x = parsed(text, a=first, b=second), correlated(20)
    candidate = onnxq.rewrite(model, compute="float").model
    sites = onnxq.compare(model, candidate, inputs={"x": x[None]}, by_site=True)["sites"]
    last = next(site for site in sites if site["weight"] == "b")

    a, b = (onnxq.quantize(weight).dequantize() for weight in (first, second))
    exact = np.maximum(x @ first, 0) @ second
    for key, value in (("own_error", x @ first), ("accumulated_error", x @ a)):
        error = np.linalg.norm(np.maximum(value, 0) @ b - exact) / np.linalg.norm(exact)
        assert last[key] == pytest.approx(error, rel=1e-3)
    assert last["bits_per_weight"] == 4.625


@pytest.mark.parametrize("target", ["onnxq", "ort", "qdq"])
def test_the_one_quantized_site_is_found(llama, target):
    candidate = onnxq.rewrite(llama, llama.with_name("one.onnx"), sites="mlp_down@0", target=target)
    result = onnxq.compare(llama, candidate["output"], windows=1, by_site=True)
    worst, *others = result["sites"]
    assert (worst["site"], worst["layer"]) == ("mlp_down", 0)
    assert 0.05 < worst["own_error"] < 0.12  # of its own output, though the residual is fused in
    assert max(site["own_error"] for site in others) < 1e-5
    sites = by_label(result)
    assert sites["attn_q", 0]["accumulated_error"] < 1e-5 < sites["attn_q", 1]["accumulated_error"]


def test_fused_weights_and_rounded_activations_are_listed(llama):
    path = llama.with_name("fused.onnx")
    onnxq.rewrite(llama, path, sites="weights,attn_k_out@1", act_bits=2)
    result = onnxq.compare(llama, path, windows=1, by_site=True)
    sites = by_label(result)
    assert len(sites) == 2 * 7 + 2 + 1
    assert result["sites"][0] is sites["attn_k_out", 1]
    assert sites["mlp_gate", 0]["measured_with"] == ["mlp_up@0"]
    assert len({sites[name, 0]["own_error"] for name in ("attn_q", "attn_k", "attn_v")}) == 3


def test_the_advised_recipe_lowers_the_loss(llama, texts, tmp_path, capsys):
    plain, better, page = tmp_path / "plain.onnx", tmp_path / "better.onnx", tmp_path / "page.html"
    onnxq.rewrite(llama, plain)
    with pytest.raises(SystemExit, match="0"):
        main(f"compare {llama} {plain} --text {texts[1]} --by-site --html {page}".split())
    assert "mlp_down@1" in capsys.readouterr().out
    advice = html.unescape(re.search("<pre>(.*)</pre>", page.read_text(), re.DOTALL)[1])
    (tmp_path / "advice.toml").write_text(advice)
    onnxq.rewrite(llama, better, recipe=tmp_path / "advice.toml")
    before, after = (onnxq.compare(llama, path, text=texts[1])["kl"] for path in (plain, better))
    assert after < 0.7 * before


def test_the_page_loads_nothing_and_escapes_names(tmp_path):
    name = '"><img src=x onerror=alert(1)></pre><script>'
    model = square_product()
    model.graph.initializer[0].name = model.graph.node[0].input[1] = name
    candidate = onnxq.rewrite(model).model
    result = onnxq.compare(model, candidate, windows=2, html=tmp_path / "page.html")
    assert result["sites"][0]["effect"] == pytest.approx(result["relative_error"] ** 2)

    tags, attributes, text = set(), set(), []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, pairs: (tags.add(tag), attributes.update(dict(pairs)))
    parser.handle_data = text.append
    parser.feed((tmp_path / "page.html").read_text())
    assert not tags & {"img", "script", "link"}
    assert not attributes & {"src", "href", "onerror"}
    assert f"weight:{name}" in text


@pytest.mark.parametrize("name", ["model.onnx", "q.onnx.data", "tokenizer.json", "a.txt", "t.json"])
def test_the_page_never_replaces_an_input(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    onnx.save(square_product(), "model.onnx")
    onnxq.rewrite("model.onnx", "q.onnx")
    for other in ("tokenizer.json", "a.txt", "t.json"):
        (tmp_path / other).write_text("mine")
    with pytest.raises(onnxq.InputError, match="would overwrite"):
        onnxq.compare("model.onnx", "q.onnx", text="a.txt", tokenizer="t.json", html=name)


def test_a_failed_write_leaves_the_old_page(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "page.html").write_text("old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match=r"page\.html"):
        onnxq.compare(
            square_product(), onnxq.rewrite(square_product()).model, html=tmp_path / "page.html"
        )
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_an_unrelated_candidate_is_refused(llama):
    with pytest.raises(onnxq.InputError, match="the file that was rewritten"):
        onnxq.compare(llama, square_product(), by_site=True)

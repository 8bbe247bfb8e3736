import json

import onnx
import pytest

import onnxq
from onnxq.analysis.weights import find_weights
from onnxq.cli import main
from onnxq.errors import InputError
from onnxq.graph import load
from onnxq.tagging import select, tag
from tests.graphs import Builder
from tests.tagging.graphs import readers


@pytest.fixture(scope="module")
def proto():
    b = Builder()
    h = b.op("Gather", b.matrix("words", 100), "ids", name="words")
    for layer in range(4):
        h = b.block(h, f"{layer}.")
    head = b.linear(b.linear(h, "extra"), "head", n=100)
    return b.model(head, inputs=("ids",))


@pytest.fixture(scope="module")
def pick(proto):
    model = load(proto)
    sites = tag(model, find_weights(model))
    return lambda selectors: select([model], sites, selectors)


@pytest.mark.parametrize(
    ("selectors", "expected"),
    [
        ("mlp_down@0", "mlp_down@0"),
        ("mlp_down@2-9, mlp_down@2,", "mlp_down@2 mlp_down@3"),
        (["lm_head", "other,embed"], "embed other lm_head"),
        ("mlp@1", "mlp_act_sum@1 mlp_act_up@1 mlp_act_in@1 mlp_act_out@1"),
        ("gelu@1", "mlp_act_in@1 mlp_act_out@1"),
        ("ln_attn@3,ln_attn_in@3", "ln_attn_in@3 ln_attn_out@3"),
        ("linear_in@0", "attn_qkv_sum@0 attn_proj_in@0 mlp_act_sum@0 mlp_act_out@0"),
        ("node:[01].q,node:head", "attn_q@0 attn_q@1 lm_head"),
        ("weight:words.weight,weight:3.[kv].*", "embed attn_k@3 attn_v@3"),
        ("tensor:2.up", "tensor:2.up"),
    ],
)
def test_selectors(pick, selectors, expected):
    assert [site.label for site in pick(selectors)] == expected.split()


def test_weights_are_the_linears_the_head_and_the_table(pick):
    assert pick("weights") == pick("linear,lm_head,embed") == pick("node:*")
    assert len(pick("linear")) == 4 * 6 + 1


def test_linear_in_reaches_each_linear_once(pick):
    rounded = sorted(reader for site in pick("linear_in") for reader in readers(site))
    assert rounded == sorted((site.node.name, 0) for site in pick("linear"))


def test_a_tensor_is_the_same_site_each_time(pick):
    assert pick("tensor:extra") == pick("tensor:extra")
    assert readers(pick("tensor:extra")[0]) == [("head", 0)]
    assert pick("tensor:head")[0].edges[0].graph_output


@pytest.mark.parametrize(
    ("selectors", "message"),
    [
        ("linear,mlp_dwon", "unknown selector 'mlp_dwon'. Did you mean 'mlp_down'"),
        ("LINEAR", "Did you mean 'linear'"),
        ("zzz", "The tags are all,"),
        (" , ", "empty"),
        ("attn@", "bad layers"),
        ("attn@3-1", "bad layers"),
        ("attn@-1", "bad layers"),
        ("attn@4", "layers 0 to 3"),
        ("embed@0", "outside the layers"),
        ("attn_qkv", "matches nothing"),
        ("node:haed", "Did you mean 'head'"),
        ("weight:head", "Did you mean 'head.weight'"),
        ("tensor:extr", "Did you mean 'extra'"),
    ],
)
def test_bad_selectors(pick, selectors, message):
    with pytest.raises(InputError, match=message):
        pick(selectors)


def test_exclusion_reaches_inside_an_operator(proto):
    listed = onnxq.sites(proto, "layernorm@0", exclude="ln_attn_in")["sites"]
    assert [e["site"] for e in listed] == ["ln_attn_out", "ln_mlp", "ln_mlp_in", "ln_mlp_out"]
    with pytest.raises(InputError, match="matches nothing"):
        onnxq.sites(proto, "ln_mlp_in", exclude="ln_mlp")


def run(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main(["sites", *map(str, arguments)])
    return stop.value.code, capsys.readouterr().out


def test_command(proto, tmp_path, capsys):
    path = tmp_path / "model.onnx"
    onnx.save(proto, path)

    code, out = run(capsys, path, "--json")
    entries = json.loads(out)["sites"]
    assert (code, entries) == (0, onnxq.sites(proto)["sites"])
    (entry,) = [e for e in entries if (e["site"], e["layer"]) == ("mlp_up", 2)]
    assert (entry["kind"], entry["weight"], entry["shape"]) == ("linear", "2.up.weight", [64, 32])

    code, out = run(capsys, path, "--sites", "mlp_up,mlp_down", "--exclude", "mlp_down@1")
    rows = [" ".join(line.split("linear")[0].split()) for line in out.splitlines()[1:4]]
    assert (code, rows) == (0, ["0, 2-3 mlp_up", "mlp_down", "1 mlp_up"])

    assert run(capsys, path, "--sites", "nonsense")[0] == 2
    assert run(capsys, tmp_path / "absent.onnx")[0] == 2

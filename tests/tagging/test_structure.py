"""Blocks spelled in unusual ways, and things that only look like blocks."""

import numpy as np
import pytest
import torch

from onnxq.errors import InputError, OnnxqWarning
from tests.graphs import WIDTH, Builder
from tests.tagging.graphs import disguised, readers, roles, tagged

BLOCK = {"q": "attn_q", "k": "attn_k", "v": "attn_v", "o": "attn_proj"}
BLOCK |= {"up": "mlp_up", "down": "mlp_down"}


def block_roles(prefix, layer):
    return {f"{prefix}{name}.weight": f"{role}@{layer}" for name, role in BLOCK.items()}


def by_label(model):
    return {site.label: site for site in tagged(model)}


def test_a_head_with_a_hidden_layer_is_no_mlp():
    b = Builder()
    model = b.model(b.mlp(b.norm(b.block("x")), "head."))
    assert roles(model) == block_roles("", 0) | {
        "head.up.weight": "other",
        "head.down.weight": "other",
    }


def test_an_adapter_is_no_mlp():
    b = Builder()
    h = b.block("x", "0.")
    h = b.op("Add", h, b.mlp(h, "adapter.", width=4))
    found = roles(b.model(b.block(h, "1.")))
    assert found.pop("adapter.up.weight") == found.pop("adapter.down.weight") == "other@1"
    assert found == block_roles("0.", 0) | block_roles("1.", 1)


def test_an_unknown_mixer_is_other_in_its_own_layer():
    b = Builder()
    h = b.linear("x", "stem")
    for layer in range(2):
        h = b.op("Add", h, b.op("Sin", b.linear(b.norm(h), f"{layer}.mix")))
        h = b.op("Add", h, b.mlp(b.norm(h), f"{layer}."))
    found = roles(b.model(h))
    assert [found[f"{name}.weight"] for name in ("stem", "0.mix", "1.mix", "1.up")] == [
        *("other", "other@0", "other@1", "mlp_up@1")
    ]


def test_attention_with_no_projection_does_not_take_the_next_product():
    b = Builder()
    q, k, v = (b.linear("x", role) for role in "qkv")
    h = b.op("Add", "x", b.op("Attention", q, k, v))
    found = roles(b.model(b.op("Add", h, b.mlp(b.norm(h)))))
    assert found == {name: role for name, role in block_roles("", 0).items() if name[0] != "o"}


def test_one_product_that_is_query_key_and_value_has_no_role():
    b = Builder()
    h = b.linear("x", "stem")
    assert roles(b.model(b.op("Attention", h, h, h)))["stem.weight"].startswith("other")


@pytest.mark.parametrize("spelling", ["einsum", "einsum, keys first", "transposed", "doubtful"])
def test_queries_and_keys_are_told_apart_or_left_alone(spelling):
    b = Builder()
    q, k, v = (b.linear("x", role) for role in "qkv")

    def swap(x):
        return b.op("Transpose", x, perm=[0, 2, 1])

    if spelling == "transposed":
        weights = b.op("Softmax", b.op("MatMul", k, swap(q)), axis=1)
        mixed = swap(b.op("MatMul", swap(v), weights))
    elif spelling == "doubtful":
        mixed = b.op("MatMul", b.op("Softmax", swap(b.op("MatMul", k, swap(q)))), v)
    else:
        first = spelling == "einsum"
        operands, equation = ((q, k), "bid,bjd->bij") if first else ((k, q), "bjd,bid->bij")
        weights = b.op("Softmax", b.op("Einsum", *operands, equation=equation))
        mixed = b.op("Einsum", weights, v, equation="bij,bjd->bid")
    found = roles(b.model(b.op("Add", "x", b.linear(mixed, "o"))))
    expected = ["other@0"] * 2 if spelling == "doubtful" else ["attn_q@0", "attn_k@0"]
    assert [found[f"{role}.weight"] for role in "qkvo"] == [*expected, "attn_v@0", "attn_proj@0"]


def test_a_cache_does_not_make_attention_cross():
    b = Builder()
    a = b.norm("x")
    k, v = (b.op("Concat", f"past_{r}", b.linear(a, r), axis=1, name=f"all_{r}") for r in "kv")
    h = b.op("Add", "x", b.linear(b.op("Attention", b.linear(a, "q"), k, v), "o"))
    model = b.model(b.op("Add", h, b.mlp(b.norm(h))), k, v, inputs=("x", "past_k", "past_v"))
    assert roles(model) == block_roles("", 0)
    assert not any(site.cross for site in tagged(model))
    assert readers(by_label(model)["attn_k_out@0"]) == [("all_k", 1)]


def test_cross_attention_over_a_cache_shares_its_layer():
    b = Builder()
    h = b.op("Add", "x", b.attention(b.norm("x")))
    mixed = b.op("Attention", b.linear(b.norm(h), "cross.q"), "keys", "values")
    h = b.op("Add", h, b.linear(mixed, "cross.o"))
    sites = tagged(b.model(b.op("Add", h, b.mlp(b.norm(h))), inputs=("x", "keys", "values")))
    assert {site.layer for site in sites} == {0}
    crossing = {site.use.name: site.name for site in sites if site.use and site.cross}
    assert crossing == {"cross.q.weight": "attn_q", "cross.o.weight": "attn_proj"}


def test_towers_are_numbered_in_the_order_of_the_outputs():
    b = Builder()
    first, second = b.block(b.block("x", "a0."), "a1."), b.block("y", "b0.")
    model = b.model(second, first, inputs=("x", "y"))
    expected = block_roles("b0.", 0) | block_roles("a0.", 1) | block_roles("a1.", 2)
    for seed in range(5):
        copy, names = disguised(model, seed)
        assert {names[name]: role for name, role in roles(copy).items()} == expected


def test_each_branch_of_an_if_starts_from_layer_0():
    bodies = {}
    for side in ("then", "else"):
        b = Builder()
        bodies[f"{side}_branch"] = b.graph(b.block(b.block("x", f"{side}0"), f"{side}1"), inputs=())
    b = Builder()
    found = roles(b.model(b.op("If", "flag", name="y", **bodies), inputs=("x", "flag")))
    for side in ("then", "else"):
        assert (block_roles(f"{side}0", 0) | block_roles(f"{side}1", 1)).items() <= found.items()


def test_post_norm_edges():
    b = Builder()
    h = b.norm(b.op("Add", b.attention("x"), "x", name="add1"), "norm1")
    sites = by_label(b.model(b.norm(b.op("Add", h, b.mlp(h), name="add2"), "norm2")))
    assert readers(sites["re_attn_out_fx@0"]) == [("k", 0), ("q", 0), ("v", 0)]
    assert readers(sites["add_attn_in_re@0"]) == [("add1", 1)]
    assert readers(sites["add_attn_in_fx@0"]) == [("add1", 0)]
    assert readers(sites["ln_attn_in@0"]) == [("norm1", 0)]
    assert readers(sites["ln_attn_out@0"]) == [("add2", 0), ("up", 0)]
    assert sites["ln_mlp_out@0"].edges[0].graph_output


@pytest.mark.parametrize("stream_first", [False, True])
def test_parallel_edges(stream_first):
    b = Builder()
    a = b.norm("x")
    terms = [b.attention(a), b.mlp(a)]
    terms.insert(0 if stream_first else 2, "x")
    sites = by_label(b.model(b.op("Add", b.op("Add", *terms[:2], name="1"), terms[2], name="2")))
    names = ["add_attn_in_fx", "add_mlp_in_fx", "re_attn_out_re", "re_mlp_out_re", "add_mlp_in_re"]
    if stream_first:
        expected = [("1", 1), ("2", 1), ("1", 0), ("1", 0), ("2", 0)]
    else:
        expected = [("1", 0), ("1", 1), ("2", 1), ("2", 1), ("2", 1)]
    assert [readers(sites[f"{name}@0"]) for name in names] == [[edge] for edge in expected]


def test_a_shared_reshape_is_one_edge_under_every_name():
    b = Builder()
    flat = b.op("Reshape", b.norm("x"), [1, -1, WIDTH])
    sites = by_label(b.model(b.op("Add", "x", b.attention(flat))))
    assert readers(sites["ln_attn_out@0"]) == readers(sites["attn_qkv_sum@0"])
    assert readers(sites["attn_q_in@0"]) == [("q", 0)]
    assert ("q", 0) in readers(sites["ln_attn_out@0"])


def test_fused_ops_hide_their_inner_edges():
    b, ones = Builder(), np.ones(WIDTH)
    qkv = b.linear(b.norm("x"), "qkv", n=3 * WIDTH)
    mixed = b.linear(b.op("com.microsoft.GroupQueryAttention", qkv, "", ""), "o")
    skip_norm = "com.microsoft.SkipSimplifiedLayerNormalization"
    m, _, _, h = b.op(skip_norm, "x", mixed, ones, name="skip1", outputs=4)
    hidden = b.op("com.microsoft.BiasGelu", b.linear(m, "up"), ones)
    sites = by_label(
        b.model(b.op(skip_norm, b.linear(hidden, "down"), h, ones, ones, name="skip2"))
    )
    assert {s.name: s.hidden for s in sites.values() if s.hidden and not s.members} == {
        **dict.fromkeys(["attn_q_out", "attn_k_out", "attn_v_out"], "GroupQueryAttention"),
        **dict.fromkeys(["re_mlp_out_fx", "ln_mlp_in", "add_mlp_in_fx"], skip_norm[14:]),
        "mlp_act_in": "BiasGelu",
    }
    assert sites["attn_qkv@0"].use.name == "qkv.weight"
    assert readers(sites["add_attn@0"]) == [("skip1", 0), ("skip1", 1)]
    assert readers(sites["re_mlp_out_re@0"]) == [("skip2", 1)]
    assert sites["ln_mlp@0"].hidden
    assert readers(sites["ln_mlp@0"]) == [("up", 0)]


def test_attention_that_holds_its_weight():
    b = Builder()
    tables = [b.matrix(name) for name in ("words", "positions")]
    x = b.op("com.microsoft.EmbedLayerNormalization", "ids", "", *tables)
    mixed = b.op("com.microsoft.Attention", x, b.matrix("qkv", WIDTH, 3 * WIDTH), name="fused")
    sites = by_label(b.model(b.op("Add", x, b.linear(mixed, "o")), inputs=("ids",)))
    assert sites["attn_qkv@0"].use.name == "qkv.weight"
    assert readers(sites["attn_qkv_sum@0"]) == [("fused", 0)]
    assert sites["attn_v_out@0"].hidden == "Attention"
    assert sites["embed"].hidden == "EmbedLayerNormalization"


def test_a_rope_table_is_no_embedding():
    b = Builder()
    x = b.op("Gather", b.matrix("words", 100), "ids")
    cos = b.op("Gather", b.matrix("cos", 64), "ids")
    q, k = (b.op("Mul", b.linear(x, role), cos) for role in "qk")
    y = b.op("Add", x, b.linear(b.op("Attention", q, k, b.linear(x, "v")), "o"))
    found = roles(b.model(y, k, inputs=("ids",)))
    assert found["words.weight"] == "embed"
    assert "cos.weight" not in found


@pytest.mark.parametrize(
    ("start", "pooled", "n", "role"),
    [
        ("ids", False, 100, "lm_head"),
        ("ids", False, 99, "other"),
        ("ids", False, 2, "other"),  # as many as the token types
        ("x", False, 100, "lm_head"),
        ("x", True, 100, "other"),
    ],
)
def test_the_head_projects_to_the_vocabulary(start, pooled, n, role):
    b, x = Builder(), start
    if start == "ids":
        x = b.op("Add", *(b.op("Gather", b.matrix(f"e{rows}", rows), x) for rows in (100, 2)))
    h = b.norm(b.block(x))
    h = b.op("ReduceMean", h, [1]) if pooled else h
    assert roles(b.model(b.linear(h, "head", n=n), inputs=(start,)))["head.weight"] == role


class Decoder(torch.nn.Module):
    """Keeps the layer's flags from being traced as inputs."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, memory):
        return self.layer(x, memory)


@pytest.mark.filterwarnings("ignore")
def test_torch_transformer_with_packed_projections(tmp_path):
    torch.manual_seed(0)
    layer = torch.nn.TransformerDecoderLayer(WIDTH, 4, 64, batch_first=True).eval()
    inputs = (torch.ones(2, 5, WIDTH), torch.ones(2, 3, WIDTH))
    torch.onnx.export(Decoder(layer), inputs, tmp_path / "model.onnx", dynamo=False)
    found = [(s.label, s.cross) for s in tagged(tmp_path / "model.onnx") if s.use]
    assert found == [
        *[("attn_qkv@0", False), ("attn_proj@0", False), ("attn_q@0", True), ("attn_proj@0", True)],
        *[("mlp_up@0", False), ("mlp_down@0", False), ("other@0", False)],  # fused keys and values
    ]


def test_depth_needs_no_recursion():
    b, h = Builder(), "x"
    for layer in range(150):
        h = b.block(h, f"{layer}.")
    for _ in range(3000):
        h = b.op("Neg", h)
    assert block_roles("149.", 149).items() <= roles(b.model(b.linear(h, "last"))).items()


def test_metadata_overrides_the_tagger():
    b = Builder()
    h = b.block("x")
    b.nodes[1].metadata_props.add(key="onnxq.site", value="other")
    marked = b.op("Sin", b.linear(h, "first", site="mlp_up@7, mlp_act_up@7"), site="mlp_gelu@7")
    sites = by_label(b.model(b.linear(marked, "head", site="lm_head")))
    assert sites["other@0"].use.name == "q.weight"
    assert "attn_q@0" not in sites
    assert sites["mlp_up@7"].use.name == "first.weight"
    assert sites["lm_head"].use.name == "head.weight"
    assert readers(sites["mlp_act_up@7"]) == [("first", 0)]
    assert readers(sites["mlp_act_in@7"]) == [(marked, 0)]
    assert readers(sites["mlp_act_out@7"]) == [("head", 0)]


def test_a_marked_edge_replaces_its_namesake():
    b = Builder()
    marked = b.op("Identity", b.attention(b.norm("x")), name="mark", site="add_attn_in_fx")
    sites = tagged(b.model(b.op("Add", "x", marked, name="add")))
    assert [readers(s) for s in sites if s.name == "add_attn_in_fx"] == [[("mark", 0)]]
    assert [readers(s) for s in sites if s.name == "add_attn"] == [[("add", 0), ("mark", 0)]]


@pytest.mark.parametrize(
    ("site", "message"),
    [("mlp_dwn", "Did you mean 'mlp_down'"), ("mlp_up@x", "@layer"), ("mlp_up", "constant weight")],
)
def test_bad_metadata(site, message):
    b = Builder()
    with pytest.raises(InputError, match=message):
        tagged(b.model(b.op("Relu", "x", site=site)))


def test_metadata_on_a_constant_warns():
    b = Builder()
    with pytest.warns(OnnxqWarning, match="reads no data"):
        tagged(b.model(b.op("Add", "x", b.op("Neg", np.ones(WIDTH), site="mlp_act_in"))))

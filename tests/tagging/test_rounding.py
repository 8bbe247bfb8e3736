"""A rewritten graph computes what the torch Llama does when it rounds the same sites itself."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import onnxq
from models.export import export
from models.llama import Llama
from onnxq import reference
from tests.tagging.graphs import tagged

# Written out apart from the tagger's table, which it checks.
_SKIPS = "re_attn_out_re re_attn_out_fx re_mlp_out_re re_mlp_out_fx add_attn_in_re add_mlp_in_re"
_ATTN = "attn_qkv_sum attn_q_in attn_k_in attn_v_in attn_q_out attn_k_out attn_v_out attn_proj_in"
_MLP = "mlp_act_sum mlp_act_gate mlp_act_up mlp_act_in"
_BRANCHES = "add_attn_in_fx add_mlp_in_fx"
_TAGS = {
    "linear": "attn_q attn_k attn_v attn_proj mlp_gate mlp_up mlp_down",
    "residual": f"{_SKIPS} {_BRANCHES} add_attn add_mlp",
    "layernorm": "ln_attn_in ln_attn_out ln_mlp_in ln_mlp_out ln_attn ln_mlp",
    "attn": _ATTN,
    "mlp": f"{_MLP} mlp_act_out",
    "gelu": "mul_act_in1 mul_act_in2 mul_act_out mul_act mlp_gelu",
    "te_like": f"ln_attn_out ln_mlp_out {_ATTN} {_MLP} {_BRANCHES} mul_act_in2 mul_act_out",
    "linear_in": "attn_qkv_sum attn_proj_in mlp_act_sum mul_act_out",
}
TAGS = {tag: set(names.split()) for tag, names in _TAGS.items()}
NAMES = sorted(set().union(*TAGS.values()))
TAGS["weights"] = TAGS["linear"] | {"embed", "lm_head"}
TAGS["all"] = {*NAMES, *TAGS["weights"]}

pytestmark = pytest.mark.filterwarnings("ignore:.*no activation site is selected")

IDS = torch.randint(256, (8, 5), generator=torch.Generator().manual_seed(0))
BITS = 5
# Most cases use DeepSpeed's grid. It shrinks a little on each pass, so an edge that is rounded
# twice shows. And on the standard grid the product of two rounded values is often an exact tie.


@pytest.fixture(scope="module")
def llama():
    return Llama()


@pytest.fixture(scope="module")
def proto(llama, tmp_path_factory):
    return onnx.load(export(llama, tmp_path_factory.mktemp("llama")))


def in_torch(llama, chosen, grid="deepspeed", layers=(0, 1, None)):
    def rounding(value, layer, names):
        if chosen.isdisjoint(names) or layer not in layers:
            return value
        if names[0] not in TAGS["weights"]:
            return reference.quantize_dequantize(value, bits=BITS, grid=grid)
        bits = 4 if names[0] in TAGS["linear"] else 8
        weight = onnxq.quantize(value.numpy(), bits=bits, symmetric=bits == 8, method="rtn", axis=1)
        return torch.from_numpy(weight.dequantize())

    return llama(IDS, rounding).numpy()


def in_onnx(proto, selectors, grid="deepspeed", library=False, **settings):
    settings |= {"method": "rtn", "compute": "float", "act_bits": BITS, "act_grid": grid}
    summary = onnxq.rewrite(proto, sites=selectors, **settings)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    if library:
        options.register_custom_ops_library(str(onnxq.library_path()))
    session = onnxruntime.InferenceSession(summary.model.SerializeToString(), options)
    return session.run(None, {"input_ids": IDS.numpy()})[0]


def check(llama, found, expected):
    def errors(other):
        return np.abs(found - other).max(axis=(1, 2))

    # Float noise can tip one value over a rounding boundary, which changes its whole sequence.
    assert (errors(expected) < 1e-4).sum() >= len(IDS) - 2
    assert (errors(llama(IDS).numpy()) > 1e-2).all()


def test_the_model_the_tagger_and_this_file_know_the_same_41_names(llama, proto):
    offered = set()
    llama(IDS, lambda value, layer, names: offered.update(names) or value)
    assert len(NAMES) == 41
    assert offered == {site.name for site in tagged(proto)} == TAGS["all"]


@pytest.mark.parametrize("selector", [*NAMES, *TAGS])
def test_each_name_and_tag(llama, proto, selector):
    found = in_onnx(proto, selector)
    check(llama, found, in_torch(llama, TAGS.get(selector, {selector})))


@pytest.mark.parametrize(
    ("tag", "grid"),
    [
        ("te_like", "standard"),
        ("linear_in", "standard"),
        ("weights", "standard"),
        ("all", "deepspeed"),
    ],
)
def test_with_the_kernels(llama, proto, tag, grid):
    check(llama, in_onnx(proto, tag, grid, library=True), in_torch(llama, TAGS[tag], grid))


def test_layers_and_exclusions(llama, proto):
    found = in_onnx(proto, "layernorm,mlp_down", exclude="all@0,ln_attn")
    check(llama, found, in_torch(llama, {"ln_mlp", "mlp_down"}, layers=[1]))


@pytest.mark.parametrize("target", ["onnxq", "ort", "qdq"])
@pytest.mark.parametrize("selectors", ["weights", "all"])
def test_a_rewritten_graph_keeps_its_roles(proto, target, selectors):
    fused = {"attn_qkv": ["attn_q", "attn_k", "attn_v"], "mlp_gate_up": ["mlp_gate", "mlp_up"]}
    sites = tagged(onnxq.rewrite(proto, sites=selectors, target=target, method="rtn").model)
    found = [(name, s.layer) for s in sites if s.use for name in fused.get(s.name, [s.name])]
    assert found == [(site.name, site.layer) for site in tagged(proto) if site.use]
    operators = {site.label for site in sites if site.kind == "operator"}
    assert operators == {site.label for site in tagged(proto) if site.kind == "operator"}

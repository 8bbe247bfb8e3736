"""The tagger against real architectures, with torch's modules as the truth."""

from collections import defaultdict

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from onnxq.tagging.table import AROUND_CONV, TABLE
from tests import graphs
from tests.tagging import zoo
from tests.tagging.graphs import disguised, tagged

OUTSIDE_BLOCKS = {"embed", "lm_head", "other", "conv", "rnn_input", "rnn_hidden", *AROUND_CONV}
ROUTED = {"router", *(name for name in TABLE if name.startswith("expert_"))}
LLAMA = set(TABLE) - OUTSIDE_BLOCKS - ROUTED - {"attn_qkv", "mlp_gate_up"}
UNGATED = {"mlp_gate", "mlp_act_gate", "mul_act", "mul_act_in1", "mul_act_in2", "mul_act_out"}
ONE_NORM = {"ln_mlp", "ln_mlp_in", "ln_mlp_out"}
# These are symmetric differences: the fused name comes, and the separate ones go.
FUSED_QKV = {"attn_qkv", "attn_q", "attn_k", "attn_v", "attn_q_in", "attn_k_in", "attn_v_in"}
FUSED_GATE = {"mlp_gate_up", "mlp_gate", "mlp_up", "mlp_act_gate", "mlp_act_up"}

# How each family's names differ from Llama's. Those that are not listed are just ungated.
DIFFERENCES = {
    **{family: set() for family in ("llama", "llama_biased", "qwen2", "qwen3", "gemma2", "gemma3")},
    **{family: set() for family in ("olmo2", "granite", "stablelm", "t5_gated", "dinov2_gated")},
    **dict.fromkeys(("gpt2", "gpt_neox", "bloom"), UNGATED | FUSED_QKV),
    **dict.fromkeys(("phi", "gptj"), UNGATED | ONE_NORM),
    "cohere": ONE_NORM,
    "falcon": UNGATED | FUSED_QKV | ONE_NORM,
    "phi3": FUSED_QKV | FUSED_GATE,
}

# TorchScript fails on Whisper, and on Cohere gives a graph that does not run.
# Opset 14 spells norms out; 23 fuses attention.
CASES = [f"{family}-script-14" for family in zoo.FAMILIES if family not in ("whisper", "cohere")]
CASES += ["whisper-dynamo-18", "gpt2-dynamo-18", "cohere-dynamo-23", "bert-script-20"]
CASES += ["llama-script-18-half", "bert-script-18-optimized", "gpt2-script-18-optimized"]


@pytest.mark.parametrize("case", CASES)
def test_family(case, tmp_path):
    family, exporter, opset, *variant = case.split("-")
    model = zoo.build(family).to(torch.float16 if variant == ["half"] else torch.float32)
    path = zoo.export(model, tmp_path / "model.onnx", exporter == "dynamo", int(opset))
    if variant == ["optimized"]:
        path = optimized(path)
    proto = onnx.load(path)
    sites = tagged(proto)

    check_weights(model, sites)
    check_names(family, sites)
    check_disguise(proto, sites)
    # ONNX Runtime's optimizer multiplies with FusedMatMul, and this decoder runs at one batch only.
    if variant != ["optimized"] and family != "whisper_decoder":
        check_fused(model, proto)
    if variant != ["half"]:
        check_values(model, proto, sites)


def optimized(path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path.with_name("optimized.onnx"))
    onnxruntime.InferenceSession(path, options)
    return options.optimized_model_filepath


def check_weights(model, sites):
    linears = [site for site in sites if site.kind == "linear"]
    found = {zoo.fingerprint(site.weight.values()): (site.name, site.layer) for site in linears}
    assert found == zoo.expected_roles(model)

    tables = {
        zoo.fingerprint(module.weight.detach())
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Embedding) and "relative_attention_bias" not in name
    }
    embedded = {zoo.fingerprint(s.weight.values()) for s in sites if s.name == "embed"}
    assert embedded <= tables
    if "input_ids" in zoo.example_inputs(model):
        assert zoo.fingerprint(model.get_input_embeddings().weight.detach()) in embedded


def check_names(family, sites):
    layers = defaultdict(list)
    for site in sites:
        if site.layer is not None:
            layers[site.layer, site.cross].append(site.name)
    expected = LLAMA ^ DIFFERENCES.get(family, UNGATED)
    for (_, cross), names in layers.items():
        assert sorted(names) == sorted(n for n in expected if "attn" in n or not cross)
    assert any(cross for _, cross in layers) == family.startswith(("t5", "bart", "whisper"))


def check_disguise(proto, sites):
    def describe(site, name):
        edges = [
            (name(edge.tensor.name), sorted((name(node.name), slot) for node, slot in edge.readers))
            for edge in site.edges
        ]
        return site.label, site.cross, site.hidden, site.node and name(site.node.name), edges

    copy, old_names = disguised(proto)
    assert [describe(s, old_names.get) for s in tagged(copy)] == [describe(s, str) for s in sites]


def check_fused(model, proto):
    """Every attention becomes one node, and real tokens get the results that they had."""
    fused, kept = (graphs.rewrite(proto, fuse=fuse, method="rtn") for fuse in (True, False))
    ops = [entry["op"] for entry in fused["attention"]]
    has_cross = model.config.is_encoder_decoder
    assert all(ops) and ops.count("ai.onnxq Attention") >= 2
    assert ops.count("ai.onnxq CrossAttention") == 2 * has_cross

    inputs = zoo.example_inputs(model)
    feeds = {port.name: inputs[port.name].numpy() for port in proto.graph.input}
    real = ...
    if "attention_mask" in feeds:
        feeds["attention_mask"][0, :2] = feeds["attention_mask"][1, -1] = 0
        real = ... if has_cross else feeds["attention_mask"] == 1
    expected = graphs.run(kept.model, feeds, library=True)[0]
    real = real if expected.ndim == 3 else ...
    actual = graphs.run(fused.model, feeds, library=True)[0]
    tolerance = 1e-4 if model.dtype == torch.float32 else 1e-2
    if model.config.model_type in ("granite", "dinov2"):
        tolerance = 2.0**-10  # their layer scales go into float16 scales, which round again
    graphs.assert_close([actual[real]], [expected[real]], tolerance)


def check_values(model, proto, sites):
    """Each edge that torch can see, at a linear or a norm, holds what torch computes there."""
    inputs = zoo.example_inputs(model)
    calls = record_calls(model, inputs)
    values = edge_values(proto, sites, inputs)
    by_name = {(site.name, site.layer, site.cross): site for site in sites}
    modules = {zoo.fingerprint(m.weight.detach()): m for m, _, _ in zoo.linears(model)}
    norms = [pair for module, pair in calls.items() if "Norm" in type(module).__name__]

    def holds(site, expected):
        return same(values[site.edges[0].tensor.name], expected)

    for site in sites:
        if site.kind == "linear" and site.layer is not None:
            given, result = calls[modules[zoo.fingerprint(site.weight.values())]]
            assert holds(site.input, given), site
            assert site.input.name != "linear_in"
            outputs = output_sites(site, by_name)
            if not any(output.hidden for output in outputs) and outputs:
                parts = [values[output.edges[0].tensor.name].ravel() for output in outputs]
                assert same(np.sort(np.concatenate(parts)), np.sort(result.ravel())), site
        elif site.name in ("ln_attn", "ln_mlp") and not site.hidden:
            into, out_of = site.members
            assert any(holds(into, x) and holds(out_of, y) for x, y in norms), site


def output_sites(linear, by_name):
    gated = ("mul_act", linear.layer, False) in by_name
    names = {
        "attn_qkv": ["attn_q_out", "attn_k_out", "attn_v_out"],
        "mlp_gate_up": ["mlp_act_in", "mul_act_in2"],
        "mlp_gate": ["mlp_act_in"],
        "mlp_up": ["mul_act_in2" if gated else "mlp_act_in"],
    }.get(linear.name, [f"{linear.name}_out"])
    keys = [(name, linear.layer, linear.cross) for name in names]
    return [by_name[key] for key in keys if key in by_name]


def same(a, b):
    return a.size == b.size and np.allclose(a.ravel(), b.ravel(), rtol=1e-3, atol=1e-3)


def record_calls(model, inputs):
    calls = {}

    def record(module, arguments, result):
        if arguments and isinstance(result, torch.Tensor) and torch.is_tensor(arguments[0]):
            calls.setdefault(module, (arguments[0].numpy().copy(), result.numpy().copy()))

    for module in model.modules():
        module.register_forward_hook(record)
    with torch.no_grad():
        zoo.Positional(model, list(inputs))(*inputs.values())
    return calls


def edge_values(proto, sites, inputs):
    names = sorted({edge.tensor.name for site in sites for edge in site.edges})
    known = {output.name for output in proto.graph.output}
    proto.graph.output.extend(onnx.ValueInfoProto(name=n) for n in names if n not in known)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    feeds = {port.name: inputs[port.name].numpy() for port in session.get_inputs()}
    return dict(zip(names, session.run(names, feeds), strict=True))

import itertools
import weakref

import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.torch
import torch
import transformers
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import onnxq
from onnxq import InputError, layouts, reference
from onnxq.quant import QuantizedWeight
from tests.exporting.checkpoints.build import CONFIGS, random_weight, save, save_checkpoint
from tests.exporting.helpers import assert_same_logits, tiny_decoder
from tests.hub_models import VOCABULARY, randomize

PRODUCTS = {"onnxq": "Int4MatMul", "ort": "MatMulNBits", "qdq": "DequantizeLinear"}


@pytest.mark.filterwarnings("ignore:TensorRT refuses")
@pytest.mark.parametrize(
    ("format", "family", "layout", "options"),
    [
        ("awq", "qwen2", {"shards": 3}, {"compute": "int8"}),
        ("gptq", "llama", {"act_order": True}, {"target": "ort"}),
        ("gptq_v2", "gpt2", {"act_order": True}, {"target": "qdq", "cache": False}),
        ("compressed-tensors", "llama", {"symmetric": True, "group": 128}, {"dtype": "float16"}),
    ],
)
def test_logits_match_the_dequantized_model(tmp_path, format, family, layout, options):
    model, weights = save_checkpoint(tmp_path / "in", format, family, **layout)
    result = onnxq.export(tmp_path / "in", tmp_path / "out", **options)

    target = options.get("target", "onnxq")
    compute = options.get("compute", "float")
    facts = {"format": format, "weights": len(weights), "target": target, "compute": compute}
    assert result["checkpoint"] == facts
    assert set(result["files"]) == {path.name for path in (tmp_path / "out").iterdir()}
    nodes = onnx.load(result["output"]).graph.node
    assert PRODUCTS[target] in {node.op_type for node in nodes}
    exact = onnxruntime.SessionOptions()  # by default it runs qdq models with int8 activations
    exact.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "0")
    session = onnxq.session(result["output"], options=exact)
    dtype = options.get("dtype", "float32")
    assert_same_logits(session, model, dtype, tolerance=0.1 if compute == "int8" else None)


def test_codes_arrive_bit_for_bit_and_one_layer_at_most_is_float(tmp_path, monkeypatch):
    _, weights = save_checkpoint(tmp_path / "in", "awq")
    original, made, most_alive = QuantizedWeight.dequantize, [], [0]

    def watched(weight):
        made.append(weakref.ref(values := original(weight)))
        most_alive[0] = max(most_alive[0], sum(ref() is not None for ref in made))
        return values

    monkeypatch.setattr(QuantizedWeight, "dequantize", watched)
    result = onnxq.export(tmp_path / "in", tmp_path / "out", target="ort")
    assert most_alive == [1]

    graph = onnx.load(result["output"]).graph
    arrays = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    casts = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "Cast"}
    products = [node for node in graph.node if node.op_type == "MatMulNBits"]
    assert len(products) == len(weights)
    stored = {
        b"".join(part.tobytes() for part in layouts.unpack_matmul_nbits(*parts))
        for parts in ([arrays[casts.get(x, x)] for x in node.input[1:4]] for node in products)
    }
    assert stored == {
        codes.tobytes() + scales.tobytes() + zeros.astype(np.uint8).tobytes()
        for codes, scales, zeros in weights.values()
    }


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"model.layers.0.mlp.act_fn.scales": torch.ones(128)}, "no place for .*act_fn.scales"),
        ({"model.embed_tokens.qweight": torch.zeros(8, 8).int()}, "not a linear layer"),
    ],
)
def test_tensors_that_would_be_lost_are_refused(tmp_path, extra, message):
    save_checkpoint(tmp_path / "in", "awq", extra=extra)
    with pytest.raises(InputError, match=message):
        onnxq.export(tmp_path / "in", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_settings_under_text_config_and_names_that_transformers_changes(tmp_path):
    """Gemma 3's files say language_model.model where its modules say model.language_model."""
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=sizes | {"vocab_size": VOCABULARY, "num_key_value_heads": 1, "head_dim": 16},
        vision_config=sizes | {"image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
        architectures=["Gemma3ForConditionalGeneration"],
    )
    model = randomize(transformers.Gemma3ForConditionalGeneration(config))
    weight, _, values = random_weight(64, 32)
    model.model.language_model.layers[0].mlp.up_proj.weight.data = torch.from_numpy(values)
    model.save_pretrained(tmp_path / "float")
    tensors = safetensors.torch.load_file(tmp_path / "float" / "model.safetensors")
    layer = "language_model.model.layers.0.mlp.up_proj"
    del tensors[f"{layer}.weight"]
    tensors |= {f"{layer}.{part}": value for part, value in layouts.pack_awq(*weight).items()}
    settings = config.to_dict()
    settings["text_config"]["quantization_config"] = CONFIGS["awq"]
    save(tmp_path / "in", tensors, settings)

    result = onnxq.export(tmp_path / "in", tmp_path / "out", text_only=True)
    assert result["checkpoint"]["weights"] == 1
    assert_same_logits(onnxq.session(result["output"]), model, "float32")


def save_mixtral(folder, quantized_experts):
    """With GPTQ experts and router in activation order. Returns the model that it stands for."""
    tiny_decoder("mixtral", num_local_experts=8).save_pretrained(folder)
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    packed = dict(tensors)
    for expert, part in itertools.product(quantized_experts, ("w1", "w2", "w3")):
        layer = f"model.layers.0.block_sparse_moe.experts.{expert}.{part}"
        weight, groups, values = random_weight(
            *packed.pop(f"{layer}.weight").shape, seed=expert, act_order=True
        )
        factor = int(part[1])  # gate and up share their groups, but must differ
        tensors[f"{layer}.weight"] = torch.from_numpy(values * 2.0**-factor)
        parts = layouts.pack_gptq(*weight._replace(scales=weight.scales * 2.0**-factor))
        packed |= {f"{layer}.{name}": x for name, x in (parts | {"g_idx": groups}).items()}
    router = "model.layers.0.block_sparse_moe.gate"
    weight, groups, values = random_weight(*packed.pop(f"{router}.weight").shape, act_order=True)
    tensors[f"{router}.weight"] = torch.from_numpy(values)
    parts = layouts.pack_gptq(*weight) | {"g_idx": groups}
    packed |= {f"{router}.{name}": x for name, x in parts.items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    config = model.config.to_dict() | {"quantization_config": CONFIGS["gptq"]}
    save(folder / "packed", packed, config)
    return model


def test_quantized_experts_are_carried_over(tmp_path):
    model = save_mixtral(tmp_path, range(8))
    result = onnxq.export(tmp_path / "packed", tmp_path / "out")
    assert result["checkpoint"]["weights"] == 16
    assert_same_logits(onnxq.session(result["output"]), model, "float32")
    # Each expert's columns are stored in its own order.
    for stored, stack in zip(stored_experts(result["output"]), ("gate_up", "down"), strict=True):
        expected = getattr(model.model.layers[0].mlp.experts, f"{stack}_proj").detach()
        if stack == "gate_up":
            expected = torch.stack(expected.chunk(2, 1), 2).flatten(1, 2)
        assert torch.equal(stored.sort().values, expected.sort().values)


def stored_experts(path):
    """The values that each ExpertMatMul multiplies by, as [experts, N, K]."""
    graph = onnx.load(path).graph
    arrays = {t.name: onnx.numpy_helper.to_array(t) for t in graph.initializer}
    for node in (node for node in graph.node if node.op_type == "ExpertMatMul"):
        sizes = {attribute.name: attribute.i for attribute in node.attribute}
        parts = [torch.tensor(arrays[name]) for name in node.input[2:5] if name]
        values = reference.dequantize(*parts, k=sizes["K"], bits=sizes["bits"])
        yield values.unflatten(0, (sizes["experts"], -1))


def save_gpt_oss(folder, exponents=(119, 123)):
    """With MXFP4 experts. Returns the model that transformers reads from it."""
    model = tiny_decoder(
        "gpt_oss", num_local_experts=4, num_experts_per_tok=2, intermediate_size=32
    )
    tensors, experts = model.state_dict(), model.model.layers[0].mlp.experts
    for name in ("gate_up_proj", "down_proj"):
        full = f"model.layers.0.mlp.experts.{name}"
        count, k, n = tensors.pop(full).shape
        blocks = torch.randint(0, 256, (count, n, k // 32, 16), dtype=torch.uint8)
        scales = torch.randint(*exponents, blocks.shape[:-1], dtype=torch.uint8)
        blocks[0, 0], scales[0, 0] = 0, 0
        tensors |= {f"{full}_blocks": blocks, f"{full}_scales": scales}
        values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        getattr(experts, name).data.copy_(values)
    config = model.config.to_dict() | {"quantization_config": {"quant_method": "mxfp4"}}
    save(folder, tensors, config | {"architectures": [type(model).__name__]})
    return model


def test_mxfp4_experts_keep_every_value(tmp_path):
    model = save_gpt_oss(tmp_path / "packed")
    result = onnxq.export(tmp_path / "packed", tmp_path / "out")
    experts = model.model.layers[0].mlp.experts
    up, down = stored_experts(result["output"])
    assert torch.equal(up, experts.gate_up_proj.mT) and torch.equal(down, experts.down_proj.mT)
    assert_same_logits(onnxq.session(result["output"]), model, "float32")


def test_an_mxfp4_scale_that_is_nan_is_refused(tmp_path):
    save_gpt_oss(tmp_path / "packed", exponents=(254, 256))
    with pytest.raises(InputError, match=r"mxfp4 weight .*_proj: its scales are not all finite"):
        onnxq.export(tmp_path / "packed", tmp_path / "out")


def test_experts_that_are_only_partly_quantized_are_refused(tmp_path):
    save_mixtral(tmp_path, range(3))
    with pytest.raises(InputError, match="does not quantize expert 3"):
        onnxq.export(tmp_path / "packed", tmp_path / "out")

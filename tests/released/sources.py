"""The float models that a release is given to rewrite."""

import numpy as np
import onnx
from onnx import numpy_helper

from onnxq import layouts

TEXT = "A small model reads a short text, and guesses which letter comes next. " * 8
ROUNDINGS = {
    "token": "act_bits = 8",
    "group": "act_group = 24\nact_bits = 4",
    "tensor": 'act_group = "tensor"\nact_asymmetric = true',
    "e4m3": 'act_format = "e4m3"',
    "e5m2": 'act_format = "e5m2"',
    "deepspeed": 'act_grid = "deepspeed"',
    "deepspeed_asymmetric": 'act_grid = "deepspeed"\nact_asymmetric = true',
    "stochastic": "act_stochastic = true\nseed = 7",
}
WIDTHS = (2, 3, 4, 5, 6, 8)
_LAYER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
_LAYER |= {"num_attention_heads": 2, "max_position_embeddings": 64}
_DECODER = _LAYER | {"num_key_value_heads": 2, "head_dim": 16, "tie_word_embeddings": True}
# Between them: a LayerNorm with its shift, an activation function, padding without a cache, a
# window, a soft cap, norms of the heads, experts, a bias on the scores, and several graphs.
FAMILIES = {
    "bert": ("", _LAYER),
    "gemma2": ("ForCausalLM", _DECODER | {"sliding_window": 4, "attn_logit_softcapping": 2.0}),
    "qwen3_moe": (
        "ForCausalLM",
        _DECODER | {"moe_intermediate_size": 32, "num_experts": 4, "num_experts_per_tok": 2},
    ),
    "t5": (
        "ForSeq2SeqLM",
        {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2}
        | {"decoder_start_token_id": 0},
    ),
}
# Activations are rounded only straight from an input, so that just a result's last bits can differ.
_OPS = """
<ir_version: 9, opset_import: ["" : 20]>
ops ({T}[5, 40] x, int64[5] ids) => (
    {T}[5, 32] biased, {T}[5, 32] wide, {T}[5, 40] gated, {T}[5, 40] rows, {T}[4, 5, 8] heads,
    {rounded}
) {{
    product = MatMul(x, w_biased)
    biased = Add(product, bias)
    positive = Abs(x)
    wide = MatMul(positive, w_wide)
    rows = Gather(table, ids)
    heads = Einsum <equation = "bk,khd->hbd"> (x, w_heads)
    {erf}
    {tanh}
    {roundings}
}}
"""
_MLP = """
    {name}_normed = LayerNormalization({source}, gain)
    {name}_gate = MatMul({name}_normed, w_{name}_gate)
    {name}_up = MatMul({name}_normed, w_{name}_up)
    {name}_active = Gelu <approximate = "{approximate}"> ({name}_gate)
    {name}_product = Mul({name}_active, {name}_up)
    {name}_down = MatMul({name}_product, w_{name}_down)
    {name} = Add({source}, {name}_down)
"""


def ops_model(dtype):
    """What a Llama lacks: a bias, both GELU gates, a product that is not plain, and roundings."""
    element = {"float32": "float", "float16": "float16"}[dtype]
    text = _OPS.format(
        T=element,
        rounded=", ".join(f"{element}[5, 40] {kind}" for kind in ROUNDINGS),
        erf=_MLP.format(name="half", source="x", approximate="none"),
        tanh=_MLP.format(name="gated", source="half", approximate="tanh"),
        roundings="\n".join(f"{kind}_in = Neg(x)\n{kind} = Neg({kind}_in)" for kind in ROUNDINGS),
    )
    model = onnx.parser.parse_model(text)
    products = [node.input[1] for node in model.graph.node if node.op_type == "MatMul"]
    shapes = {name: (32, 40) if name.endswith("down") else (40, 32) for name in products}
    shapes |= {"bias": (32,), "gain": (40,), "table": (32, 40), "w_heads": (40, 4, 8)}
    rng = np.random.default_rng(0)
    for name, shape in shapes.items():
        values = rng.normal(loc=name == "gain", scale=0.2, size=shape).astype(dtype)
        model.graph.initializer.append(numpy_helper.from_array(values, name))
    return model


def ops_recipe():
    """Every block size, both widths, both ways to multiply, and every grid."""
    rules = {
        "weight:w_biased": 'bits = 4\nblock_size = 16\ncompute = "int8"',
        "weight:w_wide": 'bits = 8\nblock_size = 64\nasymmetric = true\ncompute = "int8"',
        "weight:w_half_gate,weight:w_half_up": "block_size = 128\nsymmetric = true",
        "weight:table": "bits = 4",
    }
    rules |= {f"tensor:{kind}_in": options for kind, options in ROUNDINGS.items()}
    tables = [f'[[rule]]\nsites = "{sites}"\n{options}\n' for sites, options in rules.items()]
    return "\n".join(['compute = "float"\n', *tables])


def widths_model(dtype):
    """A MatMul and a Gather for each width and each way to multiply, and a Conv."""
    element = {"float32": "float", "float16": "float16"}[dtype]
    names = [f"{compute}_{bits}" for bits in WIDTHS for compute in ("int8", "float")]
    outputs = [f"{element}[5, 32] y_{name}" for name in names]
    outputs += [f"{element}[5, 64] rows_{bits}" for bits in WIDTHS]
    lines = [f"y_{name} = MatMul(x, w_{name})" for name in names]
    lines += [f"rows_{bits} = Gather(table_{bits}, ids)" for bits in WIDTHS]
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["" : 20]>
        widths ({element}[5, 64] x, int64[5] ids, {element}[1, 8, 4, 4] image) => (
            {", ".join(outputs)}, {element}[1, 16, 2, 2] features
        ) {{
            {" ".join(lines)}
            features = Conv(image, kernels)
        }}""")
    shapes = {f"w_{name}": (64, 32) for name in names} | {"kernels": (16, 8, 3, 3)}
    shapes |= {f"table_{bits}": (32, 64) for bits in WIDTHS}
    rng = np.random.default_rng(0)
    for name, shape in shapes.items():
        values = rng.normal(scale=0.2, size=shape).astype(dtype)
        model.graph.initializer.append(numpy_helper.from_array(values, name))
    return model


def widths_recipe():
    """Each width with zero points and without."""
    rules = []
    for bits in WIDTHS:
        rules.append(f'sites = "weight:w_int8_{bits},weight:table_{bits}"\nbits = {bits}')
        rules[-1] += "\nsymmetric = false"
        rules.append(f'sites = "weight:w_float_{bits}"\nbits = {bits}')
        rules[-1] += '\nsymmetric = true\nblock_size = 16\ncompute = "float"'
    return "".join(f"[[rule]]\n{rule}\n\n" for rule in rules)


def save_family(family, folder):
    """A Hugging Face folder of one of `FAMILIES`, with random weights and a token for each byte."""
    import torch
    import transformers

    from models.export import byte_tokenizer

    head, settings = FAMILIES[family]
    config = transformers.AutoConfig.for_model(family, vocab_size=256, **settings)
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModel{head}").from_config(config)
    with torch.no_grad():  # gains of one and biases of zero would hide a misread input
        for parameter in model.parameters():
            parameter += 0.15 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    return folder


def save_llama(folder, *, awq=False):
    """A Hugging Face folder with one random layer, and a token for each byte."""
    import safetensors.torch
    import torch
    import transformers

    from models.export import byte_tokenizer

    config = transformers.LlamaConfig(
        architectures=["LlamaForCausalLM"],
        vocab_size=256,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=128,
        initializer_range=0.15,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    tensors = transformers.LlamaForCausalLM(config).state_dict()
    del tensors["lm_head.weight"]
    tensors["model.embed_tokens.weight"] /= 4  # or each token would predict itself
    if awq:
        config.quantization_config = {"quant_method": "awq", "bits": 4, "group_size": 32}
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            n, k = tensors.pop(name).shape
            codes = np.random.default_rng(0).integers(0, 16, (n, k))
            packed = layouts.pack_awq(codes, np.full((n, k // 32), 0.02, np.float16))
            for part, array in packed.items():
                tensors[name.replace("weight", part)] = torch.tensor(array).contiguous()
    config.save_pretrained(folder)
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    return folder

"""Tiny Hugging Face models as ONNX, with the role of each weight read from its name in torch."""

import re
import warnings

import torch
import transformers

from tests.hub_models import randomize

_TEXT = {"vocab_size": 200, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
_SIZE = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_BLOCKS = _SIZE | {"intermediate_size": 96}
_GROUPED = _TEXT | _BLOCKS | {"num_key_value_heads": 2, "head_dim": 16}
_IMAGE = _BLOCKS | {"image_size": 16, "patch_size": 8, "num_labels": 200}
_RELATIVE = {"relative_attention": True, "share_att_key": True, "pos_att_type": ["p2c", "c2p"]}
_T5 = _TEXT | {"d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": 2, "num_heads": 4}
_SEQ2SEQ = _TEXT | {"d_model": 64, "decoder_start_token_id": 0}
for _side in ("encoder", "decoder"):
    _SEQ2SEQ |= {f"{_side}_layers": 2, f"{_side}_attention_heads": 4, f"{_side}_ffn_dim": 96}
_WHISPER = _SEQ2SEQ | {"num_mel_bins": 8, "max_source_positions": 8, "max_target_positions": 32}

# name: (model type, what follows "AutoModel" in its class, settings)
FAMILIES = {
    "llama": ("llama", "ForCausalLM", _GROUPED | {"tie_word_embeddings": True}),
    "llama_biased": ("llama", "ForCausalLM", _GROUPED | {"attention_bias": True, "mlp_bias": True}),
    "qwen2": ("qwen2", "ForCausalLM", _GROUPED),
    "qwen3": ("qwen3", "ForCausalLM", _GROUPED),
    "gemma2": ("gemma2", "ForCausalLM", _GROUPED),
    "gemma3": ("gemma3_text", "ForCausalLM", _GROUPED),
    "olmo2": ("olmo2", "ForCausalLM", _GROUPED),
    "granite": ("granite", "ForCausalLM", _GROUPED | {"residual_multiplier": 0.3}),
    "cohere": ("cohere", "ForCausalLM", _GROUPED),
    "nemotron": ("nemotron", "ForCausalLM", _GROUPED),
    "stablelm": ("stablelm", "ForCausalLM", _GROUPED),
    "phi": ("phi", "ForCausalLM", _GROUPED),
    "phi3": ("phi3", "ForCausalLM", _GROUPED),
    "gpt_neox": ("gpt_neox", "ForCausalLM", _TEXT | _BLOCKS),
    "gptj": ("gptj", "ForCausalLM", _TEXT | _SIZE | {"rotary_dim": 8}),
    "falcon": ("falcon", "ForCausalLM", _TEXT | _SIZE),
    "bloom": ("bloom", "ForCausalLM", _TEXT | _SIZE),
    "opt": ("opt", "ForCausalLM", _TEXT | _SIZE | {"ffn_dim": 96, "word_embed_proj_dim": 64}),
    "gpt2": ("gpt2", "ForCausalLM", _TEXT | _SIZE),
    "bert": ("bert", "", _TEXT | _BLOCKS),
    "bert_mlm": ("bert", "ForMaskedLM", _TEXT | _BLOCKS),
    "distilbert": ("distilbert", "ForSequenceClassification", _TEXT | _SIZE | {"hidden_dim": 96}),
    "mpnet": ("mpnet", "", _TEXT | _BLOCKS),
    "deberta": ("deberta-v2", "", _TEXT | _BLOCKS | _RELATIVE),
    "vit": ("vit", "ForImageClassification", _IMAGE),
    "dinov2": ("dinov2", "", _IMAGE | {"layerscale_value": 0.5}),
    "dinov2_gated": ("dinov2", "", _IMAGE | {"use_swiglu_ffn": True}),
    "t5": ("t5", "ForSeq2SeqLM", _T5),
    "t5_gated": ("t5", "ForSeq2SeqLM", _T5 | {"feed_forward_proj": "gated-gelu"}),
    "bart": ("bart", "ForSeq2SeqLM", _SEQ2SEQ),
    "whisper": ("whisper", "ForSpeechSeq2Seq", _WHISPER),
    "whisper_decoder": ("whisper", "ForCausalLM", _WHISPER),
}

# The first pattern that ends a module's name gives its role.
_ROLES = {
    "lm_head": r"lm_head|embed_out|proj_out|predictions\.decoder",
    "attn_qkv": r"c_attn|qkv_proj|query_key_value",
    "attn_q": r"q_proj|query(_proj)?|q_lin|\.q",
    "attn_k": r"k_proj|key(_proj)?|k_lin|\.k",
    "attn_v": r"v_proj|value(_proj)?|v_lin|\.v",
    "attn_proj": r"o_proj|out_proj|out_lin|\.o|(attn|attention)\.(output\.)?(c_proj|dense)",
    "mlp_gate_up": r"gate_up_proj|weights_in",
    "mlp_gate": r"gate_proj|wi_0",
    "mlp_up": r"up_proj|fc1|c_fc|fc_in|h_to_4h|lin1|intermediate\.dense|wi|wi_1",
    "mlp_down": r"down_proj|fc2|c_proj|fc_out|4h_to_h|lin2|output\.dense|wo|weights_out",
}


def build(family, **settings):
    model_type, head, defaults = FAMILIES[family]
    config = transformers.AutoConfig.for_model(model_type, **(defaults | settings))
    torch.manual_seed(0)
    return randomize(getattr(transformers, f"AutoModel{head}").from_config(config))


def fingerprint(matrix):
    """Tells random weights apart, however an exporter renamed or transposed them."""
    return float(matrix.min()), float(matrix.max())


def linears(model):
    """Each linear module with its site and layer. Decoders' layers follow encoders'."""
    for name, module in model.named_modules():
        if not isinstance(module, torch.nn.Linear | transformers.Conv1D):
            continue
        role = next((r for r, ends in _ROLES.items() if re.search(f"({ends})$", name)), "other")
        number = re.search(r"\.(\d+)\.", name)
        layer = int(number[1]) if number else None
        if number and "decoder" in name and model.config.is_encoder_decoder:
            layer += 2
        yield module, role, layer


def expected_roles(model):
    return {fingerprint(m.weight.detach()): (role, layer) for m, role, layer in linears(model)}


class Positional(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        settings = {"use_cache": False} if self.model.can_generate() else {}
        result = self.model(**dict(zip(self.names, inputs, strict=True)), **settings)
        pooled = result.get("pooler_output")
        return result[0] if pooled is None else (result[0], pooled)


def example_inputs(model):
    ids = torch.arange(3, 15).view(2, 6)
    if model.main_input_name == "pixel_values":
        return {"pixel_values": torch.ones(2, 3, 16, 16, dtype=model.dtype)}
    if model.main_input_name == "input_features":
        return {"input_features": torch.ones(2, 8, 16, dtype=model.dtype), "decoder_input_ids": ids}
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids[:, :5] + 1
    elif model.config.model_type == "whisper":
        inputs["encoder_outputs"] = torch.ones(1, 2, 8, 64, dtype=model.dtype)
    return inputs


def export(model, path, dynamo=False, opset=18):
    """TorchScript exports get a dynamic batch, which keeps their shape arithmetic in the graph."""
    inputs = example_inputs(model)
    axes = {name: {0: "batch"} for name in inputs if name != "encoder_outputs"}
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            Positional(model, list(inputs)).eval(),
            tuple(inputs.values()),
            path,
            input_names=list(inputs),
            opset_version=opset,
            dynamo=dynamo,
            external_data=False,
            verbose=False,
            dynamic_axes=None if dynamo else axes,
        )
    return path

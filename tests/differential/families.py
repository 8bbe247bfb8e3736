"""Each family that docs/export.md lists, as a tiny random model, and the share that a run takes.

ONNXQ_FAMILIES is `all`, some names with commas between them, or the number of a share. By default
the commit's hash picks the share, so it changes from one commit to the next and a rerun repeats it.
ONNXQ_KEEP_EXPORTS names a folder in which exports are kept from one run to the next.
"""

import functools
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import tokenizers
import torch
import transformers

import onnxq
from tests.encoder_decoders import models
from tests.exporting.helpers import tiny_decoder
from tests.hub_models import VOCABULARY, randomize, tiny_model

SHARES = 5
CONTEXT = 640  # more than the decoding loop reads in one step
TURN_END = "w007"
_TEMPLATE = "{% for message in messages %}{{ message.content }} " + TURN_END + " {% endfor %}"


class Family(NamedTuple):
    title: str  # in docs/export.md
    kind: str  # causal, text, speech, image (three kinds of encoder-decoder), or ctc
    build: Callable[[], torch.nn.Module]


def _causal(title, model_type, **settings):
    settings = {"max_position_embeddings": CONTEXT, "tie_word_embeddings": False} | settings
    return Family(title, "causal", lambda: tiny_decoder(model_type, **settings))


def _text(title, model_type, **settings):
    return Family(title, "text", lambda: models.tiny(model_type, **settings))


def _bart_like(title, model_type, **settings):
    settings = {"max_position_embeddings": 64} | settings
    return Family(title, "text", lambda: _without_echo(models.tiny(model_type, **settings)))


@torch.no_grad()
def _without_echo(model):
    """With a tied head, a random model repeats its last token, unless its norms flip some signs."""
    for name, parameter in model.named_parameters():
        if name.endswith("norm.weight"):
            parameter[::2] *= -1
    return model


def _seeded(cls, config):
    torch.manual_seed(0)
    return randomize(cls(config))


def _moonshine():
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2}
    sizes = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()}
    config = transformers.MoonshineConfig(
        vocab_size=VOCABULARY, hidden_size=72, intermediate_size=96, **sizes
    )
    return _without_echo(_seeded(transformers.MoonshineForConditionalGeneration, config))


def _trocr():
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        transformers.ViTConfig(**_BLOCK | {"hidden_size": 32}, image_size=32, patch_size=8),
        transformers.TrOCRConfig(**_BLOCK, decoder_ffn_dim=96),
    )
    return _seeded(transformers.VisionEncoderDecoderModel, config)


def _wav2vec2():
    convolutions = {"conv_dim": (16, 16), "conv_kernel": (10, 8), "conv_stride": (5, 8)}
    config = transformers.Wav2Vec2Config(**_BLOCK, **convolutions, num_conv_pos_embeddings=16)
    return _seeded(transformers.Wav2Vec2ForCTC, config)


_BLOCK = {"vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 96}
_BLOCK |= {"num_hidden_layers": 1, "num_attention_heads": 4}
_GEMMA = _BLOCK | {"num_key_value_heads": 2, "head_dim": 16, "sliding_window": 5}
_GEMMA |= {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
_T5 = models.SETTINGS["t5"] | {"relative_attention_num_buckets": 8}
_T5 |= {"relative_attention_max_distance": 10}
_SLIDING = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
_SLIDING |= {"num_hidden_layers": 2}
EXPERTS = {"num_local_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_DEEPSEEK = {"n_routed_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_DEEPSEEK |= {"n_group": 2, "topk_group": 1, "first_k_dense_replace": 0, "num_key_value_heads": 4}
_DEEPSEEK |= {"q_lora_rank": 32, "kv_lora_rank": 32}
_DEEPSEEK |= {"qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}
_DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_DELTA |= {"linear_key_head_dim": 8, "linear_value_head_dim": 16}
_SCALED = {"rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 48}
_LLAMA3 = _SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LONGROPE = _SCALED | {"rope_type": "longrope", "short_factor": [1.0] * 8}
_LONGROPE |= {"long_factor": [1.5, 2.0, 3.0, 5.0, 8.0, 13.0, 21.0, 34.0]}
_DYNAMIC = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}

# A share takes every fifth, so that each has some of every kind.
FAMILIES = {
    "llama": _causal("Llama", "llama", rope_parameters=_LLAMA3, tie_word_embeddings=True),
    "llama-dynamic": _causal("Llama", "llama", rope_parameters=_DYNAMIC),
    "mistral": _causal("Mistral", "mistral", sliding_window=9),
    "qwen2": _causal("Qwen2", "qwen2", use_sliding_window=True, **_SLIDING),
    "qwen3": _causal("Qwen3", "qwen3", rope_parameters=_SCALED | {"rope_type": "yarn"}),
    "gpt2": Family("GPT-2", "causal", lambda: tiny_model("gpt2", n_layer=1, n_positions=CONTEXT)),
    "gemma3": _causal("Gemma 3", "gemma3_text", query_pre_attn_scalar=16, **_SLIDING),
    "phi3": _causal(
        "Phi-3", "phi3", rope_parameters=_LONGROPE, original_max_position_embeddings=48
    ),
    "hunyuan": _causal("HunYuan", "hunyuan_v1_dense", rope_parameters=_DYNAMIC | {"alpha": 1e3}),
    "lfm2": _causal("LFM2", "lfm2", layer_types=["conv", "full_attention"], num_hidden_layers=2),
    "qwen3_5": _causal(
        "Qwen3.5",
        "qwen3_5_text",
        layer_types=["linear_attention", "full_attention"],
        num_hidden_layers=2,
        **_DELTA,
    ),
    "mamba": _causal("Mamba", "mamba", state_size=8, time_step_rank=16),
    "mamba2": _causal("Mamba-2", "mamba2", state_size=8, num_heads=8, n_groups=2, chunk_size=8),
    "qwen3_moe": _causal("Qwen3-MoE", "qwen3_moe", **EXPERTS),
    "mixtral": _causal("Mixtral", "mixtral", **EXPERTS, intermediate_size=32, sliding_window=9),
    "gpt_oss": _causal("GPT-OSS", "gpt_oss", **EXPERTS, intermediate_size=32, sliding_window=9),
    "deepseek_v3": _causal("DeepSeek-V3", "deepseek_v3", **_DEEPSEEK),
    "t5": _text("T5", "t5", **_T5),
    "bart": _bart_like("BART", "bart"),
    "mbart": _bart_like("mBART", "mbart"),
    "marian": _bart_like("Marian", "marian", decoder_vocab_size=VOCABULARY),
    "m2m_100": _bart_like("M2M100", "m2m_100"),
    "pegasus": _bart_like("Pegasus", "pegasus"),
    "blenderbot": _bart_like("Blenderbot", "blenderbot"),
    "umt5": _text("UMT5", "umt5", **_T5),
    "longt5": _text("LongT5", "longt5", **_T5, local_radius=3),
    "longt5-global": _text(
        "LongT5", "longt5", **_T5, local_radius=3, encoder_attention_type="transient-global"
    ),
    "t5gemma": _text(
        "T5Gemma", "t5gemma", encoder=_GEMMA, decoder=_GEMMA, tie_word_embeddings=False
    ),
    "whisper": Family("Whisper", "speech", lambda: models.tiny("whisper")),
    "moonshine": Family("Moonshine", "speech", _moonshine),
    "trocr": Family("TrOCR", "image", _trocr),
    "wav2vec2": Family("Wav2Vec2", "ctc", _wav2vec2),
}


def share(number):
    return list(FAMILIES)[number % SHARES :: SHARES]


@functools.cache
def _chosen():
    choice = os.environ.get("ONNXQ_FAMILIES")
    if not choice:
        command = ["git", "rev-parse", "HEAD"]
        commit = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True)
        return share(int(commit.stdout, 16) if commit.returncode == 0 else 0)
    if choice.isdigit():
        return share(int(choice))
    names = list(FAMILIES) if choice == "all" else choice.split(",")
    assert set(names) <= set(FAMILIES), f"ONNXQ_FAMILIES takes {', '.join(FAMILIES)}"
    return names


def chosen(*kinds):
    """The families of these kinds that this run tests."""
    return [name for name in _chosen() if FAMILIES[name].kind in kinds]


def words(ids):
    """The text of these tokens."""
    return " ".join(f"w{token:03}" for token in ids)


def _save_source(name, folder):
    FAMILIES[name].build().save_pretrained(folder)
    vocabulary = {words([token]): token for token in range(VOCABULARY)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, words([0])))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(_TEMPLATE)
    if name == "whisper":
        models.whisper_features().save_pretrained(folder)
        models.configure(folder, **models.WHISPER_TOKENS, _from_model_config=False)
    elif FAMILIES[name].kind in ("speech", "ctc"):
        transformers.Wav2Vec2FeatureExtractor(do_normalize=False).save_pretrained(folder)


@functools.cache
def _scratch():
    return tempfile.TemporaryDirectory()


@functools.cache
def _exported(name):
    home = Path(os.environ.get("ONNXQ_KEEP_EXPORTS") or _scratch().name, name)
    if not (home / "onnx" / "config.json").exists():
        _save_source(name, home / "source")
        onnxq.export(home / "source", home / "onnx")
    architecture = transformers.AutoConfig.from_pretrained(home / "source").architectures[0]
    return home / "onnx", getattr(transformers, architecture).from_pretrained(home / "source")


def exported(name, copy_to=None):
    """The export's folder, which only a copy may change, and the model as transformers loads it."""
    folder, model = _exported(name)
    return (shutil.copytree(folder, copy_to) if copy_to else folder), model

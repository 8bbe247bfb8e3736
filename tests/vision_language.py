"""Tiny random vision-language models, with their tokenizers and processors, built offline."""

import functools
import json
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch
import transformers
from PIL import Image

import onnxq
from tests.hub_models import FAMILIES as TEXT_FAMILIES
from tests.hub_models import VOCABULARY, randomize, tiny_tokenizer

_TEXT = TEXT_FAMILIES["qwen2"][2] | {
    "vocab_size": VOCABULARY + 64,
    "num_hidden_layers": 1,
    "max_position_embeddings": 1024,
}
_VISION = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "image_size": 32,
    "patch_size": 8,
}
_SQUARE = {"height": 32, "width": 32}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
_TEMPLATE = (
    "{% for message in messages %}{{ bos_token }}{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}"
    "{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}{{ bos_token }}assistant\n{% endif %}"
)


class _Family(NamedTuple):
    config: dict
    tokens: dict  # by the name of their id in the config
    marker: str  # what the chat template writes for an image
    processor: str
    processor_settings: dict
    image_processor: str
    image_settings: dict
    other_tokens: tuple = ()


def _tiled(name):
    places = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    return _Family(
        {"text_config": _TEXT | {"model_type": "llama"}, "vision_config": _VISION},
        {"image_token_id": "<image>"},
        "<image>",
        f"{name}Processor",
        {"image_seq_len": 4},
        f"{name}ImageProcessor",
        {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}},
        ("<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *places),
    )


def _qwen(name, **vision):
    return _Family(
        {
            "text_config": _TEXT | {"rope_parameters": _MROPE},
            "vision_config": {"num_heads": 4, "patch_size": 4, "hidden_size": 64} | vision,
            "tie_word_embeddings": True,
        },
        {
            "image_token_id": "<|image_pad|>",
            "video_token_id": "<|video_pad|>",
            "vision_start_token_id": "<|vision_start|>",
            "vision_end_token_id": "<|vision_end|>",
        },
        "<|vision_start|><|image_pad|><|vision_end|>",
        f"{name}Processor",
        {},
        "Qwen2VLImageProcessor",
        {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 48 * 48}},
    )


FAMILIES = {
    "idefics3": _tiled("Idefics3"),
    "smolvlm": _tiled("SmolVLM"),
    "llava": _Family(
        {
            "text_config": _TEXT | {"model_type": "llama"},
            # Its features are those of the last layer but one.
            "vision_config": _VISION | {"model_type": "clip_vision_model", "num_hidden_layers": 2},
            "image_seq_length": 16,
        },
        {"image_token_index": "<image>"},
        "<image>\n",
        "LlavaProcessor",
        {
            "patch_size": 8,
            "vision_feature_select_strategy": "default",
            "num_additional_image_tokens": 1,
        },
        "CLIPImageProcessor",
        {"size": {"shortest_edge": 32}, "crop_size": _SQUARE},
    ),
    "gemma3": _Family(
        {
            "text_config": _TEXT
            | {
                "num_hidden_layers": 2,
                "head_dim": 16,
                "query_pre_attn_scalar": 16,
                "sliding_window": 11,
                "layer_types": ["sliding_attention", "full_attention"],
            },
            "vision_config": _VISION | {"vision_use_head": False},
            "mm_tokens_per_image": 4,
        },
        {
            "image_token_index": "<image_soft_token>",
            "boi_token_index": "<start_of_image>",
            "eoi_token_index": "<end_of_image>",
        },
        "<start_of_image>",
        "Gemma3Processor",
        {"image_seq_length": 4},
        "Gemma3ImageProcessor",
        {"size": _SQUARE},
    ),
    "qwen2_vl": _qwen("Qwen2VL", depth=1, embed_dim=64, mlp_ratio=2),
    "qwen2_5_vl": _qwen(
        "Qwen2_5_VL",
        depth=2,
        intermediate_size=128,
        out_hidden_size=64,
        window_size=16,
        fullatt_block_indexes=[1],
    ),
}


@functools.cache
def _tokenizer(name):
    family, tokenizer = FAMILIES[name], tiny_tokenizer()
    tokenizer.add_tokens([*family.tokens.values(), *family.other_tokens], special_tokens=True)
    named = {key.removesuffix("_index"): token for key, token in family.tokens.items()}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend_tokenizer,
        **tokenizer.special_tokens_map,
        extra_special_tokens=named if name == "gemma3" else {},
        chat_template=_TEMPLATE.replace("IMAGE", family.marker),
    )


def _image_processor(name):
    family = FAMILIES[name]
    return getattr(transformers, f"{family.image_processor}Pil")(**family.image_settings)


@functools.cache
def processor(name):
    """transformers' own, without the part for videos, which needs torchvision and num2words."""
    family, tokenizer = FAMILIES[name], _tokenizer(name)
    cls = getattr(transformers, family.processor)
    parts = {"image_processor": _image_processor(name), "tokenizer": tokenizer}
    if "video_processor" in cls.get_attributes():
        parts["video_processor"] = None
    with (
        patch.object(cls, "check_argument_for_proper_class"),
        patch.object(sys.modules[cls.__module__], "num2words", str, create=True),
    ):
        return cls(**parts, chat_template=tokenizer.chat_template, **family.processor_settings)


def tiny_model(name, **settings):
    """`settings` override its config. Gemma 3 and Qwen-VL have a head tied to the embedding."""
    family, tokenizer = FAMILIES[name], _tokenizer(name)
    ids = {key: tokenizer.convert_tokens_to_ids(token) for key, token in family.tokens.items()}
    values = json.loads(json.dumps(family.config | ids | {"pad_token_id": 1} | settings))
    config = transformers.AutoConfig.for_model(name, **values)
    torch.manual_seed(0)
    model = randomize(transformers.AutoModelForImageTextToText.from_config(config))
    with torch.no_grad():  # with gains of one sign, a tied head would only repeat the last token
        model.get_decoder().norm.weight.normal_(-1 if name == "gemma3" else 0, std=2)  # it adds 1
    # Or else a reply could hold an image's token, or one that the tokenizer lacks.
    model.generation_config.suppress_tokens = list(range(VOCABULARY, _TEXT["vocab_size"]))
    return model


def save_tiny(name, folder, **settings):
    """Write a model folder as the hub has them. Returns the torch model."""
    family, model = FAMILIES[name], tiny_model(name, **settings)
    for part in (model, _tokenizer(name), _image_processor(name)):
        part.save_pretrained(folder)
    config = family.processor_settings | {"processor_class": family.processor}
    (Path(folder) / "processor_config.json").write_text(json.dumps(config))
    return model


class Exported(NamedTuple):
    source: Path
    folder: Path  # tests must not write there
    model: torch.nn.Module
    result: dict


@functools.cache
def _scratch():
    return tempfile.TemporaryDirectory()


@functools.cache
def exported(name):
    source, folder = (Path(_scratch().name, name, part) for part in ("hf", "onnx"))
    model = save_tiny(name, source)
    return Exported(source, folder, model, onnxq.export(source, folder))


def picture(width, height):
    """Coloured blotches, which differ with the size."""
    colours = np.random.default_rng([width, height]).integers(0, 256, (5, 5, 3), np.uint8)
    return Image.fromarray(colours).resize((width, height))


def prompt_inputs(name, question, images):
    """What transformers makes of one turn of a chat: the images, and then the question."""
    content = [*({"type": "image"} for _ in images), {"type": "text", "text": question}]
    text = _tokenizer(name).apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True, tokenize=False
    )
    return processor(name)(text=[text], images=[images] if images else None, return_tensors="pt")


def greedy_tokens(model, inputs, count):
    """transformers' own reply, of at most `count` tokens."""
    ids = model.generate(**inputs, max_new_tokens=count, do_sample=False)
    return ids[0, inputs["input_ids"].shape[1] :].tolist()

"""Tiny random Hugging Face models and a tiny tokenizer, built offline."""

import tokenizers
import torch
import transformers

VOCABULARY = 320
BEGIN, END = "<|begin|>", "<|end|>"
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ bos_token }}{{ message.role }}\n{{ message.content }}{{ eos_token }}\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ bos_token }}assistant\n{% endif %}"
)
TEXT = (
    "A small model reads a short text and guesses the next word. Its weights are rounded to four "
    "bits, so the file is smaller and the answers come sooner. The guesses should stay the same."
)

_BLOCKS = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
_TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
_DECODER = _BLOCKS | _TOKENS | {"num_key_value_heads": 2, "max_position_embeddings": 256}

# name: (model type, auto class, settings)
FAMILIES = {
    "llama": ("llama", "AutoModelForCausalLM", _DECODER | {"tie_word_embeddings": True}),
    "qwen2": ("qwen2", "AutoModelForCausalLM", _DECODER),
    "qwen3": ("qwen3", "AutoModelForCausalLM", _DECODER | {"head_dim": 32}),
    "mistral": ("mistral", "AutoModelForCausalLM", _DECODER | {"sliding_window": 5}),
    "phi3": ("phi3", "AutoModelForCausalLM", _DECODER),
    "gpt2": (
        "gpt2",
        "AutoModelForCausalLM",
        _TOKENS | {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 256},
    ),
    "bert": ("bert", "AutoModel", _BLOCKS | _TOKENS | {"max_position_embeddings": 256}),
    "vit": (
        "vit",
        "AutoModelForImageClassification",
        _BLOCKS | {"image_size": 32, "patch_size": 8, "num_labels": 20},
    ),
}


def tiny_model(family, seed=0, **settings):
    """A two-block model. `settings` override its config."""
    model_type, auto_class, defaults = FAMILIES[family]
    config = transformers.AutoConfig.for_model(model_type, **(defaults | settings))
    torch.manual_seed(seed)
    return randomize(getattr(transformers, auto_class).from_config(config))


@torch.no_grad()
def randomize(model):
    """Fresh models have zero biases, unit norms and flat attention, which would hide mistakes."""
    for parameter in model.parameters():
        if parameter.ndim > 1:
            parameter.normal_(std=0.15)
        else:
            parameter.add_(torch.randn_like(parameter) * 0.1)
    return model.eval()


def tiny_tokenizer():
    """Byte-level BPE, so it encodes any text; it has a chat template."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = byte_level, tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=[BEGIN, END],
        initial_alphabet=byte_level.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([TEXT], trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token=BEGIN,
        eos_token=END,
        pad_token=END,
        chat_template=CHAT_TEMPLATE,
    )


def save_tiny_model(folder, family, **settings):
    """Write a model folder, with a tokenizer unless it reads images. Returns the torch model."""
    model = tiny_model(family, **settings)
    model.save_pretrained(folder)
    if model.main_input_name == "input_ids":
        tiny_tokenizer().save_pretrained(folder)
    return model

"""Language models' files, ours and our peers'. Each is made once, and found again on later runs."""

import ctypes
import json
from collections.abc import Callable
from pathlib import Path

import numpy as np
from store import made, run_module

_LLAMA_1B = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "rope_theta": 500000.0,
    "tie_word_embeddings": True,
}
_TINY = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "vocab_size": 16384}
_TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2}

# A hub id, or the shape of a model with random weights. "tiny" is for trying the script.
MODELS = {
    "135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "360M": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "1B": _LLAMA_1B,
    "tiny": _LLAMA_1B | _TINY,
}


def checkpoint(name: str, home: Path) -> Path:
    if isinstance(source := MODELS[name], dict):
        return made(home / "checkpoint", lambda folder: random_llama(source, folder))
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(source, allow_patterns=["*.json", "*.safetensors", "*.txt"]))


def random_llama(shape: dict, folder: Path) -> None:
    import tokenizers
    import torch
    import transformers
    from safetensors.torch import save_file

    config = transformers.LlamaConfig(**shape, architectures=["LlamaForCausalLM"], dtype="float16")
    config.save_pretrained(folder)
    with torch.device("meta"):
        parameters = dict(transformers.LlamaForCausalLM(config).named_parameters())
    random = torch.Generator().manual_seed(0)
    # Drawing a billion numbers is slow. The pool's length is prime, so no two rows are alike.
    pool = (0.02 * torch.randn(16_777_259, generator=random)).half()

    def weight(like: torch.Tensor) -> torch.Tensor:
        if like.ndim == 1:
            return torch.ones(like.shape, dtype=torch.float16)
        rolled = pool.roll(int(torch.randint(len(pool), (), generator=random)))
        return rolled.repeat(-(-like.numel() // len(pool)))[: like.numel()].view(like.shape).clone()

    weights = {name: weight(like) for name, like in parameters.items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    words = ["<unk>", "<s>", "</s>", "the", *(f"w{n}" for n in range(4, config.vocab_size))]
    words_only = tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>")
    tokenizer = tokenizers.Tokenizer(words_only)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>"
    ).save_pretrained(folder)


def onnxq_file(source: Path, home: Path, provider: str) -> Path:
    """`export` and `rewrite` with default options; a GPU gets the float16 export."""
    dtype = "float16" if provider == "cuda" else "float32"
    exported = made(
        home / f"export-{dtype}",
        lambda folder: run_module("onnxq", "export", source, "-o", folder, "--dtype", dtype),
    )
    rewritten = made(
        home / f"onnxq-{provider}",
        lambda folder: run_module("onnxq", "rewrite", exported, "-o", folder / "model.onnx"),
    )
    return rewritten / "model.onnx"


def genai_folder(source: Path, home: Path, provider: str, *, every_token: bool = False) -> Path:
    """genai's int4 build. Without `every_token` it scores only the last one, as ours does."""
    options = ["hf_token=false"]
    options += [] if every_token else ["prune_lm_head=true"]
    options += ["enable_cuda_graph=true"] if provider == "cuda" else []

    def build(folder: Path) -> None:
        places = ("-i", source, "-o", folder, "-c", home / "genai-cache")
        build = ("-p", "int4", "-e", provider, "--extra_options", *options)
        run_module("onnxruntime_genai.models.builder", *places, *build)

    return made(home / (f"genai-{provider}" + "-every-token" * every_token), build)


def gguf_file(
    source: Path,
    home: Path,
    format: str,
    importance: Callable[[], dict[str, np.ndarray]] | None = None,
) -> Path:
    """`importance` gives the mean square of each weight's inputs, by the weight's GGUF name."""

    def quantize(folder: Path) -> None:
        import llama_cpp

        wide = made(home / "llama.cpp-F16", lambda to: write_gguf(source, to / "model.gguf"))
        llama_cpp._logger.set_verbose(False)
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{format}")
        if importance:
            squares, entry = importance(), llama_cpp.llama_model_imatrix_data
            entries = [
                entry(name.encode(), row.ctypes.data_as(ctypes.POINTER(ctypes.c_float)), len(row))
                for name, row in squares.items()
            ]
            settings.imatrix = (entry * (len(entries) + 1))(*entries)  # an empty one ends the list
        files = (bytes(wide / "model.gguf"), bytes(folder / "model.gguf"))
        if llama_cpp.llama_model_quantize(*files, settings):
            raise RuntimeError(f"llama.cpp cannot quantize {wide} to {format}")

    return made(home / f"llama.cpp-{format}", quantize) / "model.gguf"


def write_gguf(source: Path, file: Path) -> None:
    """A Llama in float16. It is fed token ids, so it needs no vocabulary."""
    import gguf
    from safetensors.torch import load_file

    config = json.loads((source / "config.json").read_text())
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(file, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config.get("rope_parameters", config)["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weight in load_file(source / "model.safetensors").items():
        if count := heads.get(name.split(".")[-2]):  # llama.cpp rotates neighbours, not halves
            halves = weight.view(count, 2, -1, weight.shape[1])
            weight = halves.transpose(1, 2).reshape(weight.shape)
        array = (weight.half() if weight.ndim == 2 else weight.float()).numpy()
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

"""Tiny random encoder-decoders, each exported once, and a merged decoder in optimum's manner."""

import functools
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import onnx
import soundfile
import torch
import transformers
from onnx import helper, numpy_helper

import onnxq
from tests.hub_models import VOCABULARY, randomize, tiny_tokenizer

RATE = 16000
_TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
_TOKENS |= {"decoder_start_token_id": 0, "d_model": 64}
_BART = _TOKENS | {
    f"{side}_{size}": value
    for side in ("encoder", "decoder")
    for size, value in {"layers": 1, "attention_heads": 4, "ffn_dim": 96}.items()
}
_WHISPER = {"num_mel_bins": 16, "max_source_positions": 50, "max_target_positions": 40}
SETTINGS = {
    "t5": _TOKENS | {"d_kv": 16, "d_ff": 96, "num_layers": 1, "num_heads": 4},
    "bart": _BART | {"max_position_embeddings": 64},
    "whisper": _BART | _WHISPER | {"vocab_size": VOCABULARY + 56},
}
# After the tokenizer's own come two languages, two tasks, "no timestamps", and a second of those.
WHISPER_TOKENS = {
    "is_multilingual": True,
    "lang_to_id": {"<|en|>": VOCABULARY, "<|de|>": VOCABULARY + 1},
    "task_to_id": {"translate": VOCABULARY + 2, "transcribe": VOCABULARY + 3},
    "no_timestamps_token_id": VOCABULARY + 4,
    "begin_suppress_tokens": [1],
    "suppress_tokens": [*range(VOCABULARY, VOCABULARY + 4), *range(2, 200)],
}


def whisper_features():
    return transformers.WhisperFeatureExtractor(feature_size=16, chunk_length=1)


def tiny(family, **settings):
    config = transformers.AutoConfig.for_model(family, **SETTINGS.get(family, _BART) | settings)
    auto = "AutoModelForSpeechSeq2Seq" if family == "whisper" else "AutoModelForSeq2SeqLM"
    torch.manual_seed(0)
    return randomize(getattr(transformers, auto).from_config(config))


def save_source(family, source):
    """Write a model folder as the hub has them. Returns the torch model."""
    model = tiny(family)
    model.save_pretrained(source)
    tiny_tokenizer().save_pretrained(source)
    if family == "whisper":
        whisper_features().save_pretrained(source)
        configure(source, **WHISPER_TOKENS, _from_model_config=False)
        model = type(model).from_pretrained(source)
    return model


@functools.cache
def _exported(family):
    scratch = tempfile.TemporaryDirectory()
    model = save_source(family, source := Path(scratch.name, "source"))
    onnxq.export(source, Path(scratch.name, "onnx"))
    return scratch, model


def exported(family, copy_to=None):
    """The folder, which only a copy may change, and the torch model."""
    scratch, model = _exported(family)
    folder = Path(scratch.name, "onnx")
    return (shutil.copytree(folder, copy_to) if copy_to else folder), model


def configure(folder, **settings):
    path = folder / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def chirp(seconds, rate=RATE):
    time = np.arange(round(seconds * rate)) / rate
    return (0.4 * np.sin(2 * np.pi * 900 * time * (1 + np.sin(3 * time) / 3))).astype(np.float32)


def save_sound(path, samples, rate=RATE):
    soundfile.write(path, samples, rate, "FLOAT" if path.suffix == ".wav" else None)
    return path


def merge(folder):
    """One decoder in place of the two: weights outside the If, and stand-ins for absent outputs."""
    paths = [folder / f"decoder{kind}_model.onnx" for kind in ("", "_with_past")]
    merged, later = map(onnx.load, paths)
    outputs = list(merged.graph.output)
    inputs = {value.name: value for m in (merged, later) for value in m.graph.input}
    weights, branches = {}, {}
    for name, graph in (("else_branch", merged.graph), ("then_branch", later.graph)):
        renamed = {}
        for tensor in graph.initializer:
            key = (tensor.raw_data, tuple(tensor.dims), tensor.data_type)
            renamed[tensor.name] = weights.setdefault(key, (f"w{len(weights)}", tensor))[0]
        for node in graph.node:
            node.input[:] = [renamed.get(value, value) for value in node.input]
        own = {value.name: value for value in graph.output}
        empty = numpy_helper.from_array(np.zeros((0, 4, 1, 16), np.float32))
        absent = [value.name for value in outputs if value.name not in own]
        own |= {n: helper.make_tensor_value_info(n, empty.data_type, empty.dims) for n in absent}
        nodes = [*graph.node, *(helper.make_node("Constant", [], [n], value=empty) for n in absent)]
        branches[name] = helper.make_graph(nodes, name, [], [own[value.name] for value in outputs])
    for name, tensor in weights.values():
        tensor.name = name
    switch = helper.make_tensor_value_info("use_cache_branch", onnx.TensorProto.BOOL, [1])
    node = helper.make_node("If", [switch.name], [value.name for value in outputs], **branches)
    tensors = [tensor for _, tensor in weights.values()]
    graph = helper.make_graph([node], "merged", [*inputs.values(), switch], outputs, tensors)
    merged.graph.CopyFrom(graph)
    onnx.save(merged, folder / "decoder_model_merged.onnx")
    for path in paths:
        path.unlink()
    return folder

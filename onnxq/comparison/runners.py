"""The two sides of a comparison: each takes a sample, and returns arrays by output name."""

import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from onnxq.data import hub
from onnxq.data.companions import companion_file
from onnxq.errors import InputError, require
from onnxq.graph import Model, ModelSource
from onnxq.running import runtime
from onnxq.running.decoder import Decoder
from onnxq.running.interface import IDS, MASK, Interface, Sample
from onnxq.running.probing.opening import open_model

Runner = Callable[[Sample], dict[str, np.ndarray]]

_SINGLE_STEPS = 32


def is_torch_source(source: ModelSource) -> bool:
    """A hub id, or a folder of checkpoint files."""
    if not isinstance(source, str | os.PathLike):
        return False
    patterns = ("*.safetensors", "pytorch_model*.bin")
    return hub.is_hub_id(source) or any(any(Path(source).glob(pattern)) for pattern in patterns)


class OnnxRunner:
    def __init__(self, model: Model, provider: str) -> None:
        self._session, self.interface = open_model(model, provider)
        self._failure = f"{model.path or 'the model'} fails on this input"
        self.cached_steps = 0

    def __call__(self, sample: Sample) -> dict[str, np.ndarray]:
        names, feeds = self.interface.results, self.interface.feeds(sample)
        with runtime.ort_errors(self._failure):
            results = self._session.run(names, feeds, runtime.quiet_run_options())
        return _numeric(dict(zip(names, results, strict=True)))

    def through_cache(self, sample: Sample) -> dict[str, np.ndarray]:
        """The same, but if the cache rounds, the logits come from steps that really read it."""
        if not _has_narrow_cache(self.interface) or not sample.keys() <= {IDS, MASK}:
            return self(sample)
        outputs = self(sample) if len(self.interface.results) > 1 else {}
        ids, decoder = sample[IDS], Decoder(self._session, self.interface)
        mask = sample.get(MASK, np.ones_like(ids))
        # A prompt, an answer token by token, and the next prompt: each has kernels of its own.
        length = ids.shape[1]
        cuts = range(max(length // 2, 1), min(length // 2 + _SINGLE_STEPS + 1, length))
        steps = zip(np.split(ids, cuts, axis=1), np.split(mask, cuts, axis=1), strict=True)
        with runtime.ort_errors(self._failure):
            logits = [np.array(decoder.step(*step)) for step in steps]
        self.cached_steps += len(cuts)
        return outputs | {str(self.interface.logits_name()): np.concatenate(logits, axis=1)}


def _has_narrow_cache(interface: Interface) -> bool:
    logits, tokens = interface.logits_name(), interface.tokens
    if not logits or not tokens or tokens.others or tokens.fixed_length:
        return False
    width = interface.outputs[logits].dtype.itemsize
    return any(s.kind == "cache" and s.past.dtype.itemsize < width for s in interface.state)


def _numeric(outputs: dict[str, Any]) -> dict[str, np.ndarray]:
    return {
        name: value
        for name, value in outputs.items()
        if isinstance(value, np.ndarray) and value.dtype.kind not in "OSU"
    }


def torch_runner(source: str | os.PathLike[str], candidate: Interface) -> Runner:
    """The checkpoint in float32, with its task's head only if the candidate has one."""
    companion_file(source, "config.json")  # a wrong id shows here, before the slow imports
    place, options = hub.locate(source)
    options["trust_remote_code"] = False
    torch, transformers = require("torch", "export"), require("transformers", "export")
    transformers.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(place, **options)
        is_bare = "last_hidden_state" in candidate.results and "logits" not in candidate.results
        name = "AutoModel" if is_bare else (config.architectures or ["AutoModelForCausalLM"])[0]
        loader = getattr(transformers, name, transformers.AutoModel)
        model = loader.from_pretrained(place, dtype=torch.float32, **options).eval()
    except (OSError, ValueError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise InputError(
            f"'{source}' is not an ONNX file, nor a model that transformers can load: {reason}"
        ) from error
    accepted = inspect.signature(model.forward).parameters

    def tensor(array: np.ndarray) -> Any:
        return torch.tensor(array.astype(np.int64 if array.dtype.kind in "biu" else np.float32))

    def run(sample: Sample) -> dict[str, np.ndarray]:
        try:
            with torch.inference_mode():
                outputs = model(**{k: tensor(v) for k, v in sample.items() if k in accepted})
        except (RuntimeError, ValueError, IndexError, TypeError) as error:
            raise InputError(f"{source} fails on this input: {error}") from error
        return {name: value.numpy() for name, value in outputs.items() if torch.is_tensor(value)}

    return run

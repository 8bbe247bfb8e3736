"""The two sides of a comparison: each takes a sample, and returns arrays by output name."""

import inspect
import os
from pathlib import Path
from typing import Any

import numpy as np

from onnxq.data.sources import Run
from onnxq.decoding import open_loop
from onnxq.errors import InputError, require
from onnxq.exporting.adapters import find_adapter
from onnxq.graph import ModelSource
from onnxq.model import hub
from onnxq.model.bundle import Bundle
from onnxq.model.config_files import find_file
from onnxq.model.interface import IDS, MASK, Interface, Sample
from onnxq.running import runtime
from onnxq.running.probing.sessions import open_model

_TOKENS_A_STEP = 8
_BARE_OUTPUTS = {"last_hidden_state", "token_embeddings", "sentence_embedding"}


def is_torch_source(source: ModelSource) -> bool:
    """A hub id, or a folder of checkpoint files."""
    if not isinstance(source, str | os.PathLike):
        return False
    patterns = ("*.safetensors", "pytorch_model*.bin", "adapter_model.bin")
    return hub.is_hub_id(source) or any(any(Path(source).glob(pattern)) for pattern in patterns)


class OnnxRunner:
    """With a `cache`, or if the file's own is narrow, logits come through real cached steps."""

    def __init__(self, model: Bundle, provider: str, cache: str | None = None) -> None:
        self._session, self.interface = open_model(model.entry, provider)
        self._failure = f"{model.path or 'the model'} fails on this input"
        if cache and not self.interface.decodes_with_state:
            raise InputError("--cache needs a causal language model that has a cache")
        self.loop = None
        if cache or _has_narrow_cache(self.interface):
            self.loop = open_loop(model, provider, cache=cache or "model")

    def __call__(self, sample: Sample) -> dict[str, np.ndarray]:
        names, feeds = self.interface.results, self.interface.feeds(sample)
        with runtime.ort_errors(self._failure):
            results = self._session.run(names, feeds, runtime.quiet_run_options())
        return _numeric(dict(zip(names, results, strict=True)))

    def through_cache(self, sample: Sample) -> dict[str, np.ndarray]:
        outputs, name = self(sample), self.interface.logits_name()
        if self.loop is None or name is None:
            return outputs
        if any(np.size(sample.get(state.past.name, [])) for state in self.interface.state):
            raise InputError("cached steps start from an empty cache: leave it out of --inputs")
        ids = sample[IDS]
        for row, is_real in enumerate(sample.get(MASK, np.ones_like(ids)) != 0):
            if is_real.any():
                outputs[name][row, is_real] = self.loop.score(ids[row, is_real], _TOKENS_A_STEP)
        return outputs


def _has_narrow_cache(interface: Interface) -> bool:
    if not interface.decodes_with_state:
        return False
    width = interface.outputs[str(interface.logits_name())].dtype.itemsize
    return any(s.kind == "cache" and s.past.dtype.itemsize < width for s in interface.state)


def _numeric(outputs: dict[str, Any]) -> dict[str, np.ndarray]:
    return {
        name: value
        for name, value in outputs.items()
        if isinstance(value, np.ndarray) and value.dtype.kind not in "OSU"
    }


def torch_runner(source: str | os.PathLike[str], candidate: Interface) -> Run:
    """The checkpoint in float32, with its task's head only if the candidate has one.

    A LoRA adapter is merged into its base model, as `export` merges it.
    """
    adapter = find_adapter(os.fspath(source))
    base = adapter.base if adapter else source
    find_file(base, "config.json")  # a wrong id shows here, before the slow imports
    place, options = hub.locate(base)
    options["trust_remote_code"] = False
    torch, transformers = require("torch", "export"), require("transformers", "export")
    from onnxq.exporting import lora
    from onnxq.exporting.sentences import EMBEDDING, STATES, load_head
    from onnxq.exporting.source import ignoring_adapters

    transformers.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(place, **options)
        is_bare = (
            not _BARE_OUTPUTS.isdisjoint(candidate.results) and "logits" not in candidate.results
        )
        name = "AutoModel" if is_bare else (config.architectures or ["AutoModelForCausalLM"])[0]
        loader = getattr(transformers, name, transformers.AutoModel)
        with ignoring_adapters():
            model = loader.from_pretrained(place, dtype=torch.float32, **options).eval()
    except (OSError, ValueError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise InputError(
            f"'{source}' is not an ONNX file, nor a model that transformers can load: {reason}"
        ) from error
    if adapter:
        lora.merge(model, adapter)
    head = (load_head(source) or load_head(base)) if EMBEDDING in candidate.results else None
    accepted = inspect.signature(model.forward).parameters

    def tensor(array: np.ndarray) -> Any:
        return torch.tensor(array.astype(np.int64 if array.dtype.kind in "biu" else np.float32))

    def run(sample: Sample) -> dict[str, np.ndarray]:
        try:
            with torch.inference_mode():
                inputs = {k: tensor(v) for k, v in sample.items() if k in accepted}
                outputs = dict(model(**inputs))
                if STATES in outputs:
                    outputs["token_embeddings"] = outputs[STATES]  # as optimum calls it
                if head is not None:
                    outputs[EMBEDDING] = head(outputs[STATES], inputs.get(MASK))
        except (RuntimeError, ValueError, IndexError, TypeError) as error:
            raise InputError(f"{source} fails on this input: {error}") from error
        return {name: value.numpy() for name, value in outputs.items() if torch.is_tensor(value)}

    return run

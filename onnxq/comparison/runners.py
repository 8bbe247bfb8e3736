"""The two sides of a comparison: each takes a sample, and returns arrays by output name."""

import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from onnxq.data.hub import is_hub_id
from onnxq.errors import InputError, require
from onnxq.graph import Model, ModelSource
from onnxq.running import runtime
from onnxq.running.interface import Interface, Sample

Runner = Callable[[Sample], dict[str, np.ndarray]]


def is_torch_source(source: ModelSource) -> bool:
    """A hub id, or a folder of checkpoint files."""
    if not isinstance(source, str | os.PathLike):
        return False
    patterns = ("*.safetensors", "pytorch_model*.bin")
    return is_hub_id(source) or any(any(Path(source).glob(pattern)) for pattern in patterns)


def onnx_runner(model: Model, provider: str) -> Runner:
    interface = Interface(model.proto.graph)
    session = runtime.session(model.path or model.proto, providers=provider)
    options = require("onnxruntime", "cpu").RunOptions()
    options.log_severity_level = 4  # a failure is reported once, as an exception

    def run(sample: Sample) -> dict[str, np.ndarray]:
        feeds = interface.feeds(sample)
        try:
            results = session.run(interface.results, feeds, options)
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            name, reason = model.path or "the model", runtime.error_text(error)
            raise InputError(f"{name} fails on this input: {reason}") from error
        return _numeric(dict(zip(interface.results, results, strict=True)))

    return run


def _numeric(outputs: dict[str, Any]) -> dict[str, np.ndarray]:
    return {
        name: value
        for name, value in outputs.items()
        if isinstance(value, np.ndarray) and value.dtype.kind not in "OSU"
    }


def torch_runner(source: str | os.PathLike[str], candidate: Interface) -> Runner:
    """The checkpoint in float32, with its task's head only if the candidate has one."""
    torch, transformers = require("torch", "export"), require("transformers", "export")
    transformers.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        is_bare = "last_hidden_state" in candidate.results and "logits" not in candidate.results
        name = "AutoModel" if is_bare else (config.architectures or ["AutoModelForCausalLM"])[0]
        loader = getattr(transformers, name, transformers.AutoModel)
        model = loader.from_pretrained(source, dtype=torch.float32, trust_remote_code=False).eval()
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

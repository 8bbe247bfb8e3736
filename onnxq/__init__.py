"""Quantize ONNX transformers to INT4 and run them on ONNX Runtime."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from onnxq.errors import CheckFailed, InputError, OnnxqWarning

if TYPE_CHECKING:
    from onnxq.comparison import compare
    from onnxq.diagnosis.doctor import doctor
    from onnxq.exporting import export
    from onnxq.generation import Chat, generate, generate_many
    from onnxq.hosts.embedder import Embedder
    from onnxq.hosts.sentence_transformers import sentence_transformer
    from onnxq.quant import QuantizedWeight, quantize
    from onnxq.rewriter import rewrite
    from onnxq.running.runtime import library_path, session, session_options
    from onnxq.tagging import sites
    from onnxq.timing import bench

__version__ = "0.3.0"

__all__ = [
    "Chat",
    "CheckFailed",
    "Embedder",
    "InputError",
    "OnnxqWarning",
    "QuantizedWeight",
    "bench",
    "compare",
    "doctor",
    "export",
    "generate",
    "generate_many",
    "library_path",
    "quantize",
    "rewrite",
    "sentence_transformer",
    "session",
    "session_options",
    "sites",
]

# Loaded on first use, so that `onnxq --help` is quick and each job needs only its own extras.
_HOMES = {
    "Chat": "generation",
    "Embedder": "hosts.embedder",
    "QuantizedWeight": "quant",
    "bench": "timing",
    "compare": "comparison",
    "doctor": "diagnosis.doctor",
    "export": "exporting",
    "generate": "generation",
    "generate_many": "generation",
    "library_path": "running.runtime",
    "quantize": "quant",
    "rewrite": "rewriter",
    "sentence_transformer": "hosts.sentence_transformers",
    "session": "running.runtime",
    "session_options": "running.runtime",
    "sites": "tagging",
}
_PUBLIC_MODULES = ("layouts", "reference")


def __getattr__(name: str) -> Any:
    if name in _PUBLIC_MODULES:
        return import_module(f"onnxq.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'onnxq' has no attribute {name!r}")
    from onnxq.arguments import checked_arguments

    value = getattr(import_module(f"onnxq.{_HOMES[name]}"), name)
    if not isinstance(value, type):
        value = checked_arguments(value)
        value.__module__ = __name__  # where pickle looks for it
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return [*__all__, *_PUBLIC_MODULES]

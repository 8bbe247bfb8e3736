"""`onnxq generate` and `onnxq chat`: text from a causal model. See docs/generate.md."""

from onnxq.generation.generating import Chat, generate

__all__ = ["Chat", "generate"]

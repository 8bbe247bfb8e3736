"""`onnxq generate` and `onnxq chat`: text from a prompt or a recording. See docs/generate.md."""

from onnxq.generation.generating import Chat, each_result, generate, generate_many

__all__ = ["Chat", "each_result", "generate", "generate_many"]

"""The former name of GenerationConfig, until data/answers.py has moved to it."""

from onnxq.model.generation_config import GenerationConfig as Companions

__all__ = ["Companions"]

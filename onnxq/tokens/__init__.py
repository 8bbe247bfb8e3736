"""From text to the feeds of a model that reads tokens. Needs neither torch nor transformers."""

from onnxq.tokens.decoder import Decoder
from onnxq.tokens.inputs import Port, TokenInputs, token_inputs
from onnxq.tokens.tokenizer import companion_file, companion_json, find_tokenizer, load_tokenizer

__all__ = [
    "Decoder",
    "Port",
    "TokenInputs",
    "companion_file",
    "companion_json",
    "find_tokenizer",
    "load_tokenizer",
    "token_inputs",
]

"""An encoder-decoder's folder as one model. See docs/encoder-decoders.md."""

from onnxq.running.encoder_decoder.folder import (
    DECODER,
    ENCODER,
    MERGED,
    WITH_PAST,
    Graphs,
    find_graphs,
    load_steps,
)
from onnxq.running.encoder_decoder.runner import Decoding, EncoderDecoder

__all__ = [
    "DECODER",
    "ENCODER",
    "MERGED",
    "WITH_PAST",
    "Decoding",
    "EncoderDecoder",
    "Graphs",
    "find_graphs",
    "load_steps",
]

"""What data/answers.py uses, until it has moved to decoding/speech.py's own_answer."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from onnxq.decoding.encoder_decoder import Decoding, EncoderDecoder
from onnxq.decoding.generator import Generator
from onnxq.model.bundle import ENCODER, open_bundle
from onnxq.model.whisper import Whisper


class EncoderDecoderWriter:
    def __init__(self, graphs: Any, *, tokenizer: Any = None, provider: str = "cpu") -> None:
        self.prompts = Generator(open_bundle(graphs[ENCODER], whole=True), tokenizer)
        self.model, self.ends = EncoderDecoder(graphs, provider), self.prompts.ends

    def begin(self, encoded: Any) -> tuple[Decoding, np.ndarray, None]:
        decoding, whisper = Decoding(self.model, encoded), Whisper(self.prompts.config)
        scores = decoding.step([whisper.start])[0, -1]
        for token in whisper.untimed(whisper.opening())[len(whisper.start) :]:
            scores = decoding.step([[token or whisper.heard_language(scores)]])[0, -1]
        return decoding, scores, None

    def tokens(self, decoding: Decoding, scores: Any, request: Any, source: Any) -> Iterator[int]:
        text = decoding.ids[0].tolist()
        limit = self.prompts.limit(len(text), request.options).tokens
        sampler = self.prompts.sampler(request.options, len(text), limit, source)
        for _ in range(limit):
            text.append(sampler.choose(scores.astype(np.float32), text))
            yield text[-1]
            if text[-1] in self.ends:
                return
            scores = decoding.step([text[-1:]])[0, -1]

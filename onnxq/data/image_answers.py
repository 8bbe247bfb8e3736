"""A vision-language model's own answers to prompts with images."""

from collections.abc import Iterable, Iterator
from itertools import count, tee

import numpy as np

from onnxq.data.answers import MOST_TOKENS, Answer, Answerer, answer_options
from onnxq.decoding import Continuation
from onnxq.decoding.vision import VisionEncoder
from onnxq.files import PathLike
from onnxq.model.bundle import DECODER, EMBED, VISION, Bundle
from onnxq.model.interface import IDS, Interface, Sample
from onnxq.model.vision_language import (
    FEATURES,
    decoder_sample,
    encoder_inputs,
    encoder_runs,
    spans_of,
    with_answer,
)
from onnxq.running.probing.graph_runner import GraphRunner

_TOKENS_A_STEP = 16


class ImageAnswerer(Answerer):
    """A source is a prompt's sample, and what is encoded of it are its images' spans."""

    task, source_key = "vision-language model", "images and text"

    def __init__(
        self, bundle: Bundle, tokenizer: PathLike | None, provider: str, cache: str | None
    ) -> None:
        super().__init__(bundle, tokenizer, provider, cache)
        self._encoder = VisionEncoder(bundle.graphs[VISION], provider, None)
        self._embedding = GraphRunner(bundle.entry)
        self.entry = self._embedding.interface
        self.decoder = Interface(bundle.steps[DECODER].proto.graph)

    def sources(self, sample: Sample) -> list[Sample]:
        return [sample]

    def _continuation(self, source: Sample, seed: int | None) -> tuple[Continuation, int]:
        ids, options = source[IDS][0].tolist(), answer_options(MOST_TOKENS, seed)
        self._generator.check_prompt(ids)
        inputs = encoder_inputs(source)
        images = spans_of(source, self._encoder.features(inputs) if inputs else None)
        return self._generator.continuation(ids, options, images), len(ids)

    def outputs(self, answer: Answer) -> dict[str, np.ndarray]:
        """The prompt's own logits are never made, as they would take most of the memory."""
        loop, read = self.loop, answer.tokens[:-1]
        loop.begin(answer.opening, len(read), images=answer.source)
        logits = [loop.logits()[None].astype(np.float32)]
        step = min(_TOKENS_A_STEP, loop.steps.chunk or _TOKENS_A_STEP)
        for start in range(0, len(read), step):
            loop.append(read[start : start + step], scored=step)
            logits.append(loop.scored_logits().astype(np.float32))
        outputs = {"logits": np.concatenate(logits)[None]}
        if answer.source:
            outputs[FEATURES] = np.concatenate([span.features for span in answer.source])
        return outputs

    def graph_samples(self, source: Sample, answer: Answer) -> dict[str, Sample]:
        """Of an image's tiles only the last, which shows all of it."""
        text = with_answer(source, answer.tokens)
        samples = {
            EMBED: {IDS: text[IDS]},
            DECODER: self._decoder_sample(self.decoder, text, answer),
        }
        inputs = encoder_inputs(source)
        return samples | ({VISION: encoder_runs(inputs)[-1]} if inputs else {})

    def decoder_samples(
        self, decoder: Interface, samples: Iterable[Sample], seed: int | None = None
    ) -> Iterator[Sample]:
        prompts, sources = tee(samples)
        answers = self.answers(sources, None if seed is None else count(seed))
        for prompt, answer in zip(prompts, answers, strict=True):
            yield self._decoder_sample(decoder, with_answer(prompt, answer.tokens), answer)

    def _decoder_sample(self, decoder: Interface, text: Sample, answer: Answer) -> Sample:
        embeddings = self._embedding.results(text)[self.entry.results[0]]
        return decoder_sample(decoder, text, embeddings, answer.source)

"""An encoder-decoder that is loaded once, with its tokenizer, and answers one input at a time."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from onnxq.data.recordings import AUDIO_INPUTS
from onnxq.decoding import NOT_FINITE
from onnxq.decoding.encoder_decoder import Arrays, Decoding, EncoderDecoder
from onnxq.decoding.logits_rules import logits_rules
from onnxq.decoding.sampler import Sampler
from onnxq.errors import CheckFailed, InputError, warn
from onnxq.generation.prompts import Prompts, check_prompt
from onnxq.generation.reply import Reply
from onnxq.generation.request import Request
from onnxq.generation.text import TextStream
from onnxq.model import whisper
from onnxq.model.bundle import ENCODER, WITH_PAST, Graphs
from onnxq.model.chat_messages import Message
from onnxq.model.config_files import Source
from onnxq.model.generation_config import as_list
from onnxq.model.interface import IDS

# Changes the next token's scores, given the tokens written so far.
Adjustment = Callable[[np.ndarray, list[int]], None]


class EncoderDecoderWriter:
    def __init__(
        self,
        graphs: Graphs,
        *,
        chat: bool | None = None,
        tokenizer: Source | None = None,
        provider: str = "cpu",
        threads: int | None = None,
    ) -> None:
        self._graphs, self._provider, self._threads = graphs, provider, threads
        places = [place for place in (tokenizer, graphs[ENCODER]) if place is not None]
        self.prompts = Prompts(places, chat)
        self.settings = self.prompts.files.settings
        self.ends = self.prompts.files.end_tokens(self.prompts.tokenizer)

    @cached_property
    def model(self) -> EncoderDecoder:
        """Opened when first needed, so that a bad input is refused without that wait."""
        model = EncoderDecoder(self._graphs, self._provider, self._threads)
        if WITH_PAST not in model.interfaces:
            warn("the model has no KV cache, so each token rereads the whole text")
        return model

    def require_source(self, *names: str) -> None:
        """Refuse a model whose encoder reads none of these inputs."""
        if (read := self.model.source_port.name) in names:
            return
        if read in AUDIO_INPUTS:
            raise InputError("the model reads audio: give it a file with --audio, and no prompt")
        if read == IDS:
            raise InputError("the model reads text, so --audio does not apply")
        raise InputError(f"the model reads {read}; generate can give it text or audio only")

    def write(self, messages: Sequence[Message], request: Request) -> dict[str, Any]:
        """The decoder's answer to the `messages` that the encoder reads."""
        ids = self.prompts.encode(messages, request)
        self.require_source(IDS)
        vocabulary = self.model.interfaces[ENCODER].vocabulary
        check_prompt(ids, vocabulary, self.prompts.files.positions("encoder"))
        limit = self.limit(len(self.prompts.files.start_tokens()), request)
        text = TextStream(self.prompts.tokenizer, [], request.stops, request.on_text)
        reply = Reply(request, text, self.ends, limit)
        decoding, scores, _ = self.begin(self.model.encode([ids]))
        reply.take(self.tokens(decoding, scores, request, ids))
        result = reply.result(len(ids)) | self.facts()
        if result["new_tokens"] == limit and as_list(self.settings.get("forced_eos_token_id")):
            result["stop"] = request.why_cut(limit)  # the end token was not the model's choice
        return result

    def facts(self) -> dict[str, Any]:
        return {"provider": self._provider, "cache": self.model.cache_type}

    def limit(self, given: int, request: Request) -> int:
        """The most tokens that may follow the `given` first ones."""
        positions = self.prompts.files.positions("decoder")
        return min(request.max_new_tokens, positions - given if positions else np.iinfo(int).max)

    def begin(
        self, encoded: Arrays, language: str | None = None, *, timed: bool = False
    ) -> tuple[Decoding, np.ndarray, str | None]:
        """A decoding that has read its opening tokens, the next one's scores, and the language."""
        decoding = Decoding(self.model, encoded)
        scores = decoding.step([self.prompts.files.start_tokens()])[0, -1]
        language = language or whisper.spoken_language(self.settings, scores)
        if task := whisper.task_tokens(self.settings, language, timed=timed):
            scores = decoding.step([task])[0, -1]
        return decoding, scores, language

    def tokens(
        self,
        decoding: Decoding,
        scores: np.ndarray,
        request: Request,
        source: Sequence[int] = (),
        adjust: Adjustment | None = None,
    ) -> Iterator[int]:
        """Continue what `begin` returned, up to an end token or the limit."""
        text = decoding.ids[0].tolist()
        given, limit = len(text), self.limit(len(text), request)
        settings = self.settings | dict(request.overrides)
        rules = logits_rules(settings, given=given, limit=limit, source=source, ends=self.ends)
        if adjust:
            rules.append(lambda scores, text: adjust(scores, text[given:].tolist()))
        sampler = Sampler(request.sampling, rules, request.seed)
        while True:
            token = sampler.choose(scores.astype(np.float32), text)
            if token == NOT_FINITE:
                raise CheckFailed("the model's logits hold NaN or infinity")
            text.append(token)
            yield token
            if token in self.ends or len(text) == given + limit:
                return
            scores = decoding.step([[token]])[0, -1]

"""A model that is loaded once, with its tokenizer, and writes one reply after another."""

import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from onnxq.decoding import NOT_FINITE, Loop, loop_on, open_loop
from onnxq.decoding.logits_rules import logits_rules
from onnxq.decoding.sampler import Sampler
from onnxq.errors import CheckFailed, InputError, warn
from onnxq.generation.prompts import Prompts, check_prompt
from onnxq.generation.reply import Reply
from onnxq.generation.request import Request
from onnxq.generation.text import TextStream
from onnxq.graph import find_model_file, load
from onnxq.model.chat_messages import Message
from onnxq.model.config_files import Source
from onnxq.running import runtime

_ROOM = 512  # cache slots set aside for a reply; a longer one makes more
_NOT_CAUSAL = ("ForMaskedLM", "ForPreTraining", "Classification")


class Writer:
    def __init__(
        self,
        model: Any,
        *,
        chat: bool | None,
        tokenizer: Source | None,
        provider: str,
        threads: int | None,
        cache: str,
    ) -> None:
        self._model, self._provider, self._threads = model, provider, threads
        file = str(find_model_file(model)) if isinstance(model, str | os.PathLike) else None
        if runtime.is_session(model):
            file, self._provider = runtime.file_of(model), runtime.device_of(model).kind
            if threads is not None or provider not in ("cpu", self._provider):
                raise InputError("a session has its provider and threads already; leave them out")
        places = [place for place in (tokenizer, file) if place is not None]
        if not places:
            raise InputError("a model in memory needs a tokenizer: name its file, folder or hub id")
        self.prompts, self._cache = Prompts(places, chat), cache
        self._files = self.prompts.files
        if (architecture := self._files.architecture()).endswith(_NOT_CAUSAL):
            raise InputError(f"the model is not a causal language model, but a {architecture}")
        self._files.check_supported()

    @cached_property
    def loop(self) -> Loop:
        """Opened when first needed, so that a bad prompt is refused without that wait."""
        if runtime.is_session(self._model):
            loop = loop_on(self._model, self._cache)
        else:
            model = load(self._model)
            loop = open_loop(model, self._provider, threads=self._threads, cache=self._cache)
        if not loop.inputs.state:
            warn("the model has no KV cache, so each token rereads the whole text")
        return loop

    def write(self, messages: Sequence[Message], request: Request) -> dict[str, Any]:
        """The reply to `messages`. Without a template, it continues their joined contents."""
        ids, tokenizer = self.prompts.encode(messages, request), self.prompts.tokenizer
        context = min(filter(None, (self.loop.longest, self._files.context_length())), default=None)
        check_prompt(ids, self.loop.vocabulary, context)
        limit = request.max_new_tokens
        if context:
            limit = min(limit, context - len(ids) + 1)  # the last token is never fed back
        before = ids if self.prompts.template is None else []  # a reply is a text of its own
        text = TextStream(tokenizer, before, request.stops, request.on_text)

        reply = Reply(request, text, self._files.end_tokens(tokenizer), limit)
        reused = self.loop.begin(ids, room=min(limit - 1, _ROOM))
        settings, ends = (
            self._files.settings | dict(request.overrides),
            self._files.end_tokens(tokenizer),
        )
        rules = logits_rules(settings, given=len(ids), limit=limit, source=ids, ends=ends)
        reply.take(self._tokens(Sampler(request.sampling, rules, request.seed)))
        facts = {"provider": self._provider, "cache": self.loop.cache_type}
        return reply.result(len(ids), reused) | facts

    def _tokens(self, sampler: Sampler) -> Iterator[int]:
        while True:
            loop = self.loop
            if sampler.is_greedy:
                token = loop.greedy()
            else:
                token = sampler.choose(loop.logits().astype(np.float32), loop.tokens)
            if token == NOT_FINITE:
                self._widen_cache()
                continue
            yield token
            loop.append([token])

    def _widen_cache(self) -> None:
        """A key or value may be too large for the type that we chose in place of the model's."""
        if not self.loop.narrowed:
            raise CheckFailed("the model's logits hold NaN or infinity")
        warn("the logits are not finite with a float16 cache, so the model's own type is used")
        tokens = self.loop.tokens
        self._cache = "model"
        del self.loop
        self.loop.begin(tokens)

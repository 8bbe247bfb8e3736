"""A model that is loaded once, with its tokenizer, and writes one reply after another."""

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from onnxq.data.companions import Source
from onnxq.data.tokenizer import load_tokenizer, tokenizer_errors
from onnxq.errors import CheckFailed, InputError, warn
from onnxq.generation.companions import Companions
from onnxq.generation.request import Request
from onnxq.generation.template import render_chat
from onnxq.generation.text import TextStream
from onnxq.graph import find_model_file, load
from onnxq.running import runtime
from onnxq.running.loop import NOT_FINITE, Loop, loop_on, open_loop

Message = Mapping[str, Any]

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
        self._tokenizer, self._files = load_tokenizer(places[0]), Companions(places)
        if (architecture := self._files.architecture()).endswith(_NOT_CAUSAL):
            raise InputError(f"the model is not a causal language model, but a {architecture}")
        self._chat, self._cache = chat, cache
        self.template = None if chat is False else self._files.chat_template()
        if chat:
            self.require_template("--chat")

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

    def require_template(self, user: str) -> None:
        if self.template is None:
            cause = "--no-chat turns that off" if self._chat is False else "the model has none"
            raise InputError(f"{user} needs a chat template, and {cause}")

    def write(self, messages: Sequence[Message], request: Request) -> dict[str, Any]:
        """The reply to `messages`. Without a template, it continues their joined contents."""
        ids = self._encode(messages)
        limit = self._token_limit(len(ids), request.max_new_tokens)
        ends = self._files.end_tokens(self._tokenizer)
        before = ids if self.template is None else []  # a reply is a text of its own
        text = TextStream(self._tokenizer, before, request.stops, request.on_text)

        started = time.perf_counter()
        reused = self.loop.begin(ids, room=min(limit - 1, _ROOM))
        new, times = [], []
        for token in self._tokens(request):
            times.append(time.perf_counter() - started)
            new.append(token)
            if token in ends:
                break
            text.add(token)
            if text.stopped or len(new) == limit:
                break
        whole = text.finish()

        if text.stopped:
            stop = "stop_string"
        elif new[-1] in ends:
            stop = "end_token"
        else:
            stop = "max_new_tokens" if limit == request.max_new_tokens else "context_length"
        return {
            "text": whole,
            "token_ids": new,
            "stop": stop,
            "prompt_tokens": len(ids),
            "reused_tokens": reused,
            "new_tokens": len(new),
            "prefill_tokens_per_second": (len(ids) - reused) / times[0],
            "tokens_per_second": (len(new) - 1) / (times[-1] - times[0]) if new[1:] else None,
            "seed": request.seed,
            "provider": self._provider,
            "cache": self.loop.cache_type,
        }

    def _encode(self, messages: Sequence[Message]) -> list[int]:
        if self.template is None:
            prompt = "".join(message["content"] for message in messages)
        else:
            prompt = render_chat(self.template, messages, self._files.special_tokens())
        try:
            prompt.encode()
        except UnicodeEncodeError as error:
            raise InputError("the prompt is not valid UTF-8") from error
        with tokenizer_errors():
            ids = self._tokenizer.encode(prompt, add_special_tokens=self.template is None).ids
        if not ids:
            raise InputError("the prompt is empty")
        if (known := self.loop.vocabulary) and max(ids) >= known:
            raise InputError(f"the model knows {known} tokens; the tokenizer has more")
        return ids

    def _token_limit(self, prompt: int, wanted: int) -> int:
        limits = (self.loop.longest, self._files.context_length())
        context = min(filter(None, limits), default=prompt + wanted)
        if prompt > context:
            raise InputError(f"the prompt has {prompt} tokens, and the model takes {context}")
        return min(wanted, context - prompt + 1)  # the last token is never fed back

    def _tokens(self, request: Request) -> Iterator[int]:
        sampling, rng = request.sampling, np.random.default_rng(request.seed)
        if sampling.repetition_penalty is None:
            sampling = replace(sampling, repetition_penalty=self._files.repetition_penalty())
        while True:
            loop = self.loop
            if sampling.is_greedy:
                token = loop.greedy()
            else:
                token = sampling.choose(loop.logits(), loop.tokens, rng)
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

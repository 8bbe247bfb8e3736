"""One reply to a prompt: its text as it comes, why it stops, and its figures."""

import time
from collections.abc import Iterator, Sequence

from onnxq.data.prompts import Prompts
from onnxq.decoding import Continuation
from onnxq.generation.jobs import Result
from onnxq.generation.request import Request
from onnxq.generation.text import TextStream
from onnxq.model.chat_messages import Message


class Reply:
    """A job for the decoding loop."""

    def __init__(self, prompts: Prompts, messages: Sequence[Message], request: Request) -> None:
        self._prompts, self._messages, self._request = prompts, messages, request
        self._generator = prompts.generator
        self._times: list[float] = []
        self._image_figures: dict[str, int] = {}

    def continuations(self) -> Iterator[Continuation]:
        generator, request = self._generator, self._request
        prompt = self._prompts.encode(self._messages, request.tools, request.template_args)
        self._ids, vision = prompt.ids, self._prompts.vision
        # A templated reply, or an encoder-decoder's, is a text of its own.
        continues = generator.is_causal and self._prompts.template is None
        stops = [*request.stops, *generator.config.stop_strings()]
        before = self._ids if continues else []
        self._text = TextStream(generator.tokenizer, before, stops, request.on_text)
        # These open the model's graphs, which the clock leaves out.
        generator.check_prompt(vision.text_ids(prompt) if vision else prompt.ids)
        if vision:
            self._image_figures = {"images": len(prompt.images), "new_images": vision.open(prompt)}
        self._started = time.perf_counter()
        spans = vision.spans(prompt) if vision else []
        self._continuation = generator.continuation(self._ids, request.options, spans)
        yield self._continuation

    def on_token(self) -> None:
        self._times.append(time.perf_counter() - self._started)
        if (token := self._continuation.tokens[-1]) not in self._generator.ends:
            self._text.add(token)
        if self._text.stopped:
            self._continuation.stop()

    def result(self) -> Result:
        continuation, times, text = self._continuation, self._times, self._text.finish()
        new, options = continuation.tokens, self._request.options
        reused = continuation.reused if self._generator.is_causal else 0
        result = {
            "text": text,
            "token_ids": new,
            "stop": self._why_stopped(),
            "prompt_tokens": len(self._ids),
            "reused_tokens": reused,
            "new_tokens": len(new),
            "prefill_tokens_per_second": (len(self._ids) - reused) / times[0],
            "tokens_per_second": (len(new) - 1) / (times[-1] - times[0]) if new[1:] else None,
            "seed": options.seed,
            "provider": self._generator.provider,
            "cache": self._generator.loop.cache_type,
            **self._image_figures,
        }
        return result | ({"logprobs": continuation.log_probabilities} if options.logprobs else {})

    def _why_stopped(self) -> str:
        if self._text.stopped:
            return "stop_string"
        continuation = self._continuation
        limit = self._generator.limit(len(continuation.prompt), self._request.options)
        return self._generator.why_ended(continuation.tokens, limit)

"""`generate`, `generate_many` and `Chat`."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

from onnxq.arguments import checked_arguments
from onnxq.data.message_images import ImageSources, with_pictures
from onnxq.data.prompt_files import recordings
from onnxq.data.prompts import message
from onnxq.errors import InputError, warn
from onnxq.generation.driver import Setup, open_prompts, replies, transcripts
from onnxq.generation.jobs import only_result, run_jobs
from onnxq.generation.reply import Reply
from onnxq.generation.request import make_request, make_speech_request
from onnxq.graph import ModelSource
from onnxq.model.chat_messages import Message
from onnxq.model.config_files import Source
from onnxq.terminal import progress

if TYPE_CHECKING:
    import onnxruntime

_PROMPTS_A_BATCH = 16
_RECORDINGS_A_BATCH = 4  # each holds a KV cache of 30 s of sound


def generate(
    model: ModelSource | onnxruntime.InferenceSession,
    prompt: str | Sequence[Message] | None = None,
    *,
    image: ImageSources | None = None,
    audio: Source | None = None,
    language: str | None = None,
    task: str | None = None,
    timestamps: bool = False,
    subtitles: str | None = None,
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    repetition_penalty: float | None = None,
    seed: int | None = None,
    stop: str | Sequence[str] | None = None,
    chat: bool | None = None,
    system: str | None = None,
    tools: Sequence[Any] | None = None,
    template_args: Mapping[str, Any] | None = None,
    logprobs: bool = False,
    lookup: bool = True,
    tokenizer: Source | None = None,
    provider: str = "cpu",
    threads: int | None = None,
    cache: str = "auto",
    on_text: Callable[[str], object] | None = None,
) -> dict[str, Any]:
    """Continue or answer `prompt`: a text, or messages that each have a "role" and a "content".

    `model` is an ONNX file, a folder that holds one, a proto or a session. Decoding is greedy
    unless `temperature`, `top_k` or `top_p` is given. The chat template is applied if there is one,
    unless `chat` is False. `on_text` gets each piece of text as it comes.

    A vision-language model also reads `image`: a path, a file's bytes, a PIL image, or a list.
    A speech model transcribes the file `audio` instead, in `language` or else the one it hears.
    """
    request = make_request(
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        repetition_penalty=repetition_penalty,
        seed=seed,
        stop=stop,
        tools=tools,
        template_args=template_args,
        logprobs=logprobs,
        lookup=lookup,
        on_text=on_text,
    )
    if (prompt is None) == (audio is None):
        raise InputError("give either a prompt or, for a speech model, --audio")
    speech = make_speech_request(audio, language, task, timestamps, subtitles)
    setup = Setup(tokenizer, provider, threads, cache)
    if audio is not None:
        _refuse_messages(
            image=image, chat=chat, system=system, tools=tools, template_args=template_args
        )
        return only_result(transcripts(model, setup, speech, [audio], lambda: request, rows=1))
    prompts = open_prompts(model, setup, chat, system)
    return only_result(replies(prompts, [prompt], lambda: request, 1, image))


def _refuse_messages(**options: Any) -> None:
    for name, value in options.items():
        if value:
            raise InputError(f"'{name}' goes with a prompt, and not with --audio")


def generate_many(
    model: ModelSource | onnxruntime.InferenceSession,
    prompts: Iterable[Any] | None = None,
    **options: Any,
) -> list[dict[str, Any]]:
    """What `generate` returns for each of `prompts`, in order. They are decoded in batches.

    The options are those of `generate` without `on_text`, and `batch_size`. `audio` is a folder or
    a list of recordings. A prompt that fails gives a warning, and {"error": ...} in its place.
    """
    return list(each_result(model, prompts, **options))


@checked_arguments
def each_result(
    model: ModelSource | onnxruntime.InferenceSession,
    prompts: Iterable[Any] | None = None,
    *,
    image: ImageSources | None = None,
    audio: Source | Iterable[Source] | None = None,
    language: str | None = None,
    task: str | None = None,
    timestamps: bool = False,
    subtitles: str | None = None,
    batch_size: int | None = None,
    chat: bool | None = None,
    system: str | None = None,
    tokenizer: Source | None = None,
    provider: str = "cpu",
    threads: int | None = None,
    cache: str = "auto",
    **options: Any,
) -> Iterator[dict[str, Any]]:
    """The results of `generate_many`, each as soon as it and those before it are ready."""
    new_request = partial(make_request, **options)  # each prompt draws a seed of its own
    request = new_request()
    if (prompts is None) == (audio is None):
        raise InputError("give either prompts or, for a speech model, --audio")
    if isinstance(prompts, str):
        raise InputError("'prompts' must be a list of prompts; got one text")
    if request.on_text:
        raise InputError("'on_text' is for one prompt at a time")
    if batch_size is not None and batch_size < 1:
        raise InputError(f"the batch size must be at least 1; got {batch_size}")
    speech = make_speech_request(audio, language, task, timestamps, subtitles)
    setup = Setup(tokenizer, provider, threads, cache)
    paths = [] if audio is None else recordings(audio)
    if prompts is None:
        _refuse_messages(
            image=image,
            chat=chat,
            system=system,
            tools=request.tools,
            template_args=request.template_args,
        )
        outcomes = transcripts(
            model, setup, speech, paths, new_request, batch_size or _RECORDINGS_A_BATCH
        )
    else:
        opened = open_prompts(model, setup, chat, system)
        opened.generator.open()
        outcomes = replies(opened, prompts, new_request, batch_size or _PROMPTS_A_BATCH, image)

    total = len(prompts) if isinstance(prompts, Sized) else len(paths)
    with progress("Generating", total) if total else nullcontext(lambda _: None) as advance:
        for index, outcome in enumerate(outcomes):
            about = {"audio": str(paths[index])} if paths else {}
            if isinstance(outcome, Exception):
                error = f"{'recording' if paths else 'prompt'} {index + 1}: {outcome}"
                warn(error)
                yield about | {"error": error}
            else:
                yield about | outcome
            advance(1)


class Chat:
    """A conversation. The model is loaded once, and a turn reads only what its cache lacks.

    The arguments are those of `generate`. The ones that shape a reply, such as `max_new_tokens`,
    `tools` and `on_text`, are defaults that `send` can override. `messages` may be edited. Threads
    that share a Chat take turns.
    """

    @checked_arguments
    def __init__(
        self,
        model: ModelSource | onnxruntime.InferenceSession,
        *,
        chat: bool | None = None,
        system: str | None = None,
        tokenizer: Source | None = None,
        provider: str = "cpu",
        threads: int | None = None,
        cache: str = "auto",
        **options: Any,
    ) -> None:
        make_request(**options)
        self._options = options
        self._prompts = open_prompts(
            model, Setup(tokenizer, provider, threads, cache), chat, system
        )
        if not self._prompts.generator.is_causal:
            raise InputError("an encoder-decoder holds no conversation: use generate")
        self._lock, self._is_replying = threading.RLock(), False
        self.reset()
        self._prompts.generator.open()  # now, and not at the first turn

    def reset(self) -> None:
        """Forget the conversation, but for its system message."""
        with self._lock:
            self.messages: list[Message] = [dict(each) for each in self._prompts.opening]

    @checked_arguments
    def send(
        self,
        text: str | Message | Sequence[Message],
        *,
        image: ImageSources | None = None,
        **options: Any,
    ) -> dict[str, Any]:
        """Answer `text`, and return what `generate` does. A turn that fails leaves no trace.

        In place of a text it takes one or more messages, such as the results of tools. An `image`
        stays in the conversation as it is now, whatever becomes of its file.
        """
        if isinstance(text, str):
            text = message("user", text)
        turn = self._prompts.with_image([text] if isinstance(text, Mapping) else text, image)
        request = make_request(**self._options | options)
        with self._lock:
            if self._is_replying:  # the lock lets its own thread through
                raise InputError("on_text cannot send a turn to the Chat that is replying")
            self._is_replying = True
            try:
                messages = [*self.messages, *turn]
                if self._prompts.vision:
                    messages = with_pictures(messages)
                reply = Reply(self._prompts, messages, request)
                generator = self._prompts.generator
                result = only_result(run_jobs(generator, [reply], rows=1, lookup=request.lookup))
            finally:
                self._is_replying = False
            self.messages[:] = [*messages, message("assistant", result["text"])]
        return result

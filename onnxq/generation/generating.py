"""`generate` and `Chat`."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from onnxq.arguments import checked_arguments
from onnxq.decoding import CACHES
from onnxq.errors import InputError, check_choice
from onnxq.generation.encoder_decoder import EncoderDecoderWriter
from onnxq.generation.prompts import Prompts
from onnxq.generation.request import make_request
from onnxq.generation.writer import Writer
from onnxq.graph import ModelSource
from onnxq.model.bundle import Graphs, find_graphs, graphs_beside
from onnxq.model.chat_messages import Message
from onnxq.model.config_files import Source

if TYPE_CHECKING:
    import onnxruntime


def generate(
    model: ModelSource | onnxruntime.InferenceSession,
    prompt: str | Sequence[Message] | None = None,
    *,
    audio: Source | None = None,
    language: str | None = None,
    max_new_tokens: int = 256,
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
        on_text=on_text,
    )
    if (prompt is None) == (audio is None):
        raise InputError("give either a prompt or, for a speech model, --audio")
    if language is not None and audio is None:
        raise InputError("--language goes with --audio")
    messages = [] if prompt is None else _checked(prompt)
    options: Any = {"chat": chat, "tokenizer": tokenizer, "provider": provider, "threads": threads}
    writer: Writer | EncoderDecoderWriter
    if graphs := _encoder_decoder(model):
        check_choice("an encoder-decoder's cache", cache, CACHES[:2])
        writer = EncoderDecoderWriter(graphs, **options)
    elif audio is None:
        writer = Writer(model, cache=cache, **options)
    else:
        raise InputError("--audio needs the folder of an encoder-decoder, such as Whisper's export")

    opening = _opening(system, writer.prompts)
    if audio is not None and isinstance(writer, EncoderDecoderWriter):
        from onnxq.generation.speech import transcribe

        return transcribe(writer, audio, language, request)
    if not isinstance(prompt, str):
        writer.prompts.require_template("a list of messages")
    return writer.write([*opening, *messages], request)


class Chat:
    """A conversation. The model is loaded once, and a turn reads only what its cache lacks.

    The arguments are those of `generate`. The ones that shape a reply, from `max_new_tokens` to
    `stop`, and `on_text`, are defaults that `send` can override. `messages` may be edited.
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
        if _encoder_decoder(model):
            raise InputError("an encoder-decoder holds no conversation: use generate")
        self._options, self._system = options, system
        self._writer = Writer(
            model, chat=chat, tokenizer=tokenizer, provider=provider, threads=threads, cache=cache
        )
        self.reset()
        self._writer.loop.rewind()  # loads the model now, not at the first turn

    def reset(self) -> None:
        """Forget the conversation, but for its system message."""
        self.messages = _opening(self._system, self._writer.prompts)

    @checked_arguments
    def send(self, text: str, **options: Any) -> dict[str, Any]:
        """Answer `text`, and return what `generate` does. A turn that fails leaves no trace."""
        turn = _message("user", text)
        request = make_request(**self._options | options)
        result = self._writer.write(_checked([*self.messages, turn]), request)
        self.messages += [turn, _message("assistant", result["text"])]
        return result


def _encoder_decoder(model: object) -> Graphs | None:
    """Naming one of its files picks a variant, such as the float16 one."""
    is_path = isinstance(model, str | os.PathLike)
    return find_graphs(model) or (graphs_beside(str(model)) if is_path else None)


def _message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _opening(system: str | None, prompts: Prompts) -> list[Message]:
    if system is None:
        return []
    prompts.require_template("--system")
    return [_message("system", system)]


def _checked(messages: str | Sequence[Message]) -> list[Message]:
    if isinstance(messages, str):
        return [_message("user", messages)]
    if not messages:
        raise InputError("the prompt has no messages")
    return list(messages)

"""`onnxq generate`: text from a causal ONNX model. Needs no torch. See docs/generate.md."""

import os
import secrets
import time
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from onnxq.data.tokenizer import load_tokenizer
from onnxq.errors import InputError, warn
from onnxq.generation.chat import render_chat
from onnxq.generation.companions import Companions, Source
from onnxq.generation.sampling import Sampling
from onnxq.graph.locate import find_model_file
from onnxq.running import runtime
from onnxq.running.decoder import Decoder

_PREFILL_CHUNK = 1024  # a graph gives logits for every token it is fed, which takes memory


def generate(
    model: Any,
    prompt: str,
    *,
    max_new_tokens: int = 256,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    repetition_penalty: float | None = None,
    seed: int | None = None,
    chat: bool | None = None,
    system: str | None = None,
    tokenizer: Source | None = None,
    provider: str = "cpu",
    threads: int | None = None,
    on_text: Callable[[str], object] | None = None,
) -> dict[str, Any]:
    """Continue or answer `prompt` with `model`: an ONNX file, a folder that holds one, or a proto.

    Decoding is greedy unless `temperature`, `top_k` or `top_p` is given. The chat template is
    applied if there is one, unless `chat` is False. `on_text` gets each piece of text as it comes.
    """
    if max_new_tokens < 1:
        raise InputError(f"max_new_tokens must be at least 1; got {max_new_tokens}")
    if seed is not None and seed < 0:
        raise InputError(f"the seed must be 0 or more; got {seed}")
    if isinstance(model, str | os.PathLike):
        model = find_model_file(model)
    places = [place for place in (tokenizer, model) if isinstance(place, str | os.PathLike)]
    if not places:
        raise InputError("a model in memory needs a tokenizer: name its file, folder or hub id")
    vocabulary, companions = load_tokenizer(places[0]), Companions(places)

    if temperature is None:
        temperature = 0.0 if top_k is None and top_p is None else 1.0
    if repetition_penalty is None:
        repetition_penalty = companions.repetition_penalty()
    sampling = Sampling(temperature, top_k, top_p, repetition_penalty)
    if temperature and seed is None:
        seed = secrets.randbits(32)  # reported, so that a run can be repeated

    ids = _prompt_ids(prompt, system, chat, vocabulary, companions)
    decoder = Decoder(runtime.session(model, provider, threads=threads))
    _check_causal(decoder, companions)
    limit = _new_token_limit(max_new_tokens, len(ids), decoder, companions)
    tokens = islice(_tokens(decoder, ids, sampling, np.random.default_rng(seed)), limit)

    ends = companions.end_tokens(vocabulary)
    new, times, text = _stream(tokens, ends, vocabulary, on_text or (lambda _: None))
    stop = "max_new_tokens" if limit == max_new_tokens else "context_length"
    return {
        "text": text,
        "token_ids": new,
        "stop": "end_token" if new[-1] in ends else stop,
        "prompt_tokens": len(ids),
        "new_tokens": len(new),
        "prefill_tokens_per_second": len(ids) / times[0],
        "tokens_per_second": (len(new) - 1) / (times[-1] - times[0]) if len(new) > 1 else None,
        "seed": seed if temperature else None,
        "provider": provider,
    }


def _prompt_ids(
    prompt: str, system: str | None, chat: bool | None, tokenizer: Tokenizer, files: Companions
) -> list[int]:
    template = None if chat is False else files.chat_template()
    if template is None and (chat or system is not None):
        cause = "--no-chat turns that off" if chat is False else "the model has none"
        raise InputError(f"--chat and --system need a chat template, and {cause}")
    if template is not None:
        turns = {"system": system, "user": prompt}
        messages = [{"role": role, "content": t} for role, t in turns.items() if t is not None]
        prompt = render_chat(template, messages, files.special_tokens())
    try:
        prompt.encode()
    except UnicodeEncodeError as error:
        raise InputError("the prompt is not valid UTF-8") from error
    ids = tokenizer.encode(prompt, add_special_tokens=template is None).ids
    if not ids:
        raise InputError("the prompt is empty")
    return ids


def _check_causal(decoder: Decoder, files: Companions) -> None:
    architecture = files.architecture()
    if architecture.endswith(("ForMaskedLM", "ForPreTraining", "Classification")):
        raise InputError(f"the model is not a causal language model, but a {architecture}")
    if not decoder.inputs.cache:
        warn("the model has no KV cache, so each token rereads the whole text")


def _new_token_limit(wanted: int, prompt: int, decoder: Decoder, files: Companions) -> int:
    fixed = None if decoder.inputs.cache else decoder.inputs.fixed_length
    context = min(filter(None, (fixed, files.context_length())), default=None)
    if context is None:
        return wanted
    if prompt > context:
        raise InputError(f"the prompt has {prompt} tokens, and the model takes {context}")
    return min(wanted, context - prompt + 1)  # the last token is never fed back


def _tokens(
    decoder: Decoder, prompt: list[int], sampling: Sampling, rng: np.random.Generator
) -> Iterator[int]:
    history = list(prompt)
    chunk = _PREFILL_CHUNK if decoder.inputs.cache else len(prompt)
    chunk = 1 if decoder.inputs.cache and decoder.inputs.fixed_length else chunk
    while True:
        logits = _step(decoder, history[decoder.length :][:chunk])
        if decoder.length < len(history):
            continue
        if max(history) >= len(logits):
            raise InputError(f"the model scores {len(logits)} tokens; the tokenizer has more")
        history.append(sampling.choose(logits, history, rng))
        yield history[-1]


def _step(decoder: Decoder, ids: list[int]) -> np.ndarray:
    try:
        return decoder.step([ids] * (decoder.inputs.fixed_batch or 1))[0, -1]
    except InputError:
        raise
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        raise InputError(f"the model failed on this text: {runtime.error_text(error)}") from error


def _stream(
    tokens: Iterator[int], ends: set[int], tokenizer: Tokenizer, emit: Callable[[str], object]
) -> tuple[list[int], list[float], str]:
    """The tokens up to and with the end token, the seconds at which each came, and their text."""
    ids: list[int] = []
    times, text, shown, started = [], "", 0, time.perf_counter()
    for token in tokens:
        times.append(time.perf_counter() - started)
        ids.append(token)
        if token in ends:
            break
        # A token's text depends on its neighbours, and it may be only part of a character.
        text = tokenizer.decode(ids)
        if (whole := len(text.rstrip("\ufffd"))) > shown:
            emit(text[shown:whole])
            shown = whole
    if text[shown:]:
        emit(text[shown:])
    return ids, times, text

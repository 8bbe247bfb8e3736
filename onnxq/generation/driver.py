"""The one way from a model and its inputs to results: for one prompt, for many, and for sound."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from onnxq.data.message_images import ImageSources
from onnxq.data.prompts import Prompts
from onnxq.data.vision import Vision
from onnxq.decoding import CACHES
from onnxq.decoding.generator import Generator
from onnxq.errors import InputError, check_choice
from onnxq.generation.jobs import Failure, Job, Result, run_jobs
from onnxq.generation.reply import Reply
from onnxq.generation.request import Request, SpeechRequest
from onnxq.model.bundle import Bundle, open_bundle
from onnxq.model.config_files import Source
from onnxq.model.task import AUDIO_INPUTS
from onnxq.running import runtime

_NOT_CAUSAL = ("ForMaskedLM", "ForPreTraining", "Classification")


@dataclass(frozen=True)
class Setup:
    """How a model is opened."""

    tokenizer: Source | None
    provider: str
    threads: int | None
    cache: str


def open_prompts(model: Any, setup: Setup, chat: bool | None, system: str | None) -> Prompts:
    """A model that reads text, and perhaps images."""
    opened, inputs = _open(model)
    if inputs.intersection(AUDIO_INPUTS):
        raise InputError("the model reads audio: give it a file with --audio, and no prompt")
    generator = _generator(opened, setup)
    if generator.is_causal and (name := generator.config.architecture()).endswith(_NOT_CAUSAL):
        raise InputError(f"the model is not a causal language model, but a {name}")
    if not generator.is_causal and "input_ids" not in inputs:
        raise InputError(f"the model reads {min(inputs)}; generate can give it text or audio only")
    sees = isinstance(opened, Bundle) and opened.is_vision_language
    vision = Vision(opened, generator, setup.threads) if sees else None
    return Prompts(generator, chat, system, vision)


def replies(
    prompts: Prompts,
    items: Iterable[Any],
    new_request: Callable[[], Request],
    rows: int,
    image: ImageSources | None,
) -> Iterator[Result | Failure]:
    """An item is a text, messages, or a record with either. An InputError is its own outcome.

    `image` goes with each item that is not a record with images of its own.
    """

    def job(item: Any) -> Job | InputError:
        if isinstance(item, InputError):
            return item
        request = new_request()
        try:
            if isinstance(item, Mapping):
                request = replace(request, tools=item.get("tools", request.tools))
            return Reply(prompts, prompts.conversation(item, image), request)
        except InputError as error:
            return error

    return run_jobs(prompts.generator, map(job, items), rows=rows, lookup=new_request().lookup)


def transcripts(
    model: Any,
    setup: Setup,
    speech: SpeechRequest,
    paths: Iterable[Source],
    new_request: Callable[[], Request],
    rows: int,
) -> Iterator[Result | Failure]:
    # Their libraries are slow to import.
    from onnxq.generation.ctc import CtcModel
    from onnxq.generation.speech import SpeechModel, Transcription

    opened, inputs = _open(model)
    if not inputs.intersection(AUDIO_INPUTS):
        reads = "text" if "input_ids" in inputs else min(inputs, default="nothing")
        raise InputError(f"the model reads {reads}, so --audio does not apply")
    if not isinstance(opened, Bundle):
        raise InputError("--audio needs a model's file or folder, and not a session")
    if opened.is_single:
        ctc = CtcModel(opened, speech, setup.tokenizer, setup.provider, setup.threads)
        return (ctc.outcome(path, new_request()) for path in paths)
    whisper = SpeechModel(_generator(opened, setup), speech)
    whisper.generator.open()
    jobs = (Transcription(whisper, path, new_request()) for path in paths)
    return run_jobs(whisper.generator, jobs, rows=rows, lookup=new_request().lookup)


def _open(model: Any) -> tuple[Any, set[str]]:
    """A bundle or a session, and the names of its first graph's inputs."""
    if runtime.is_session(model):
        return model, {port.name for port in model.get_inputs()}
    bundle = open_bundle(model, rewritten=True, whole=True)
    return bundle, {value.name for value in bundle.entry.proto.graph.input}


def _generator(opened: Any, setup: Setup) -> Generator:
    check_choice("the cache", setup.cache, CACHES)
    generator = Generator(opened, setup.tokenizer, setup.provider, setup.threads, cache=setup.cache)
    generator.config.check_supported()
    return generator

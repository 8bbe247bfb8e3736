"""The samples that the check runs: held-out calibration data, or else made-up inputs."""

import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer

from onnxq.data.made_up.questions import DESCRIPTIONS
from onnxq.data.made_up.samples import made_up_arrays, made_up_text
from onnxq.data.made_up.texts import random_windows, text_windows
from onnxq.data.sources import Data, kind_of, open_samples
from onnxq.errors import InputError
from onnxq.model.bundle import DECODER, Bundle
from onnxq.model.generation_config import GenerationConfig
from onnxq.model.interface import IDS, MASK, Interface, Sample
from onnxq.model.task import Task, find_task, text_probe
from onnxq.model.tokenizer import find_tokenizer, load_tokenizer, tokenizer_errors
from onnxq.model.vision_language import IS_IMAGE
from onnxq.model.whisper import Whisper
from onnxq.rewriter.settings import Settings
from onnxq.running.probing.graph_runner import GraphRunner

# The work that the samples may take, in tokens. A limit is held on more than a floor.
_TOKENS, _LIMIT_FACTOR = 640, 5
_MOST_LOGITS = 5e7  # which fewer tokens reach in a large vocabulary
_VALUES_A_TOKEN = 1400  # of an image or a clip, which cost about as much to run
_LEAST_COST = 110  # of a sample that is no text
_FEWEST_SAMPLES, _FEWEST_PROMPTS = 2, 4  # a prompt's image is much work for one short answer
_TEXTS_CONSIDERED = 2048
_ANSWER_LENGTH, _DESCRIPTION_LENGTH = 48, 96


class Inputs(NamedTuple):
    what: str  # for the user
    samples: list[Sample]  # of the graph that reads the user's input
    task: Task | None = None  # if it had to be known to choose them
    is_made_up: bool = True
    is_held_out: bool = True


def tokenizer_of(bundle: Bundle, settings: Settings) -> Tokenizer | None:
    if settings.tokenizer:
        return load_tokenizer(settings.tokenizer)
    with suppress(InputError):  # the rewrite does not need it
        return find_tokenizer(bundle.entry.path) if bundle.entry.path else None
    return None


def own_inputs(bundle: Bundle, settings: Settings, entry: GraphRunner) -> Inputs | None:
    """From the user's calibration data. If that is at fault, calibration will say why."""
    if not (source := settings.calibration_data):
        return None
    kind, task = kind_of(source, bundle), "auto" if bundle.is_single else "other"
    if bundle.is_vision_language and kind == "inputs":  # arrays are for one graph
        return None
    for part in ("held", "all"):  # the second is for data that is too little to split
        with suppress(InputError):
            data = Data(kind, source, settings.tokenizer, task=task, part=part, brief=True)
            read = open_samples(data, bundle, entry.interface, entry.results)
            items = read.items
            if kind == "text" and read.unit != "prompt":  # which may be sorted by subject or class
                texts = list(islice(items, _TEXTS_CONSIDERED))
                items = [texts[at] for at in np.random.default_rng(0).permutation(len(texts))]
            samples = _enough(read.feed(items), entry.interface, read.task, settings)
            is_held_out = settings.hold_out and part == "held"
            what = "held-out calibration data" if is_held_out else "the calibration data"
            return Inputs(what, samples, read.task, is_made_up=False, is_held_out=is_held_out)
    return None


def made_up_inputs(bundle: Bundle, settings: Settings, entry: GraphRunner, length: int) -> Inputs:
    """A text has at most `length` tokens."""
    interface, task = entry.interface, None
    places = [bundle.entry.path] if bundle.entry.path else []
    if bundle.is_vision_language:
        data = Data(tokenizer=settings.tokenizer, brief=True)
        what = "made-up images and prompts"
        samples = iter(open_samples(data, bundle, interface, entry.results))
    elif reads_text(interface):
        if bundle.is_single and not interface.decodes_with_state:
            probe = text_probe(interface)
            task = find_task(interface, probe, entry.results(probe), places=places)
        length = interface.text_inputs().fixed_length or length
        what, samples = made_up_text(interface, tokenizer_of(bundle, settings), task, length)
    else:
        what, samples = made_up_arrays(interface, places)
    return Inputs(what, _enough(samples, interface, task, settings), task)


def reads_text(interface: Interface) -> bool:
    return bool(interface.tokens and not interface.tokens.others)


def _enough(
    samples: Iterable[Sample], interface: Interface, task: Task | None, settings: Settings
) -> list[Sample]:
    left = 2.5 * _TOKENS if task and interface.tokens else _TOKENS  # each text gives one figure
    if not task and interface.logits_name() and interface.vocabulary:
        left = min(left, _MOST_LOGITS / interface.vocabulary)
    left *= _LIMIT_FACTOR if settings.limits else 1
    chosen = []
    for sample in samples:
        chosen.append(sample)
        values = sum(np.size(array) for key, array in sample.items() if key not in (IDS, MASK))
        cost = values / _VALUES_A_TOKEN
        left -= cost + sample[IDS].size if reads_text(interface) else max(cost, _LEAST_COST)
        if left <= 0 and len(chosen) >= (
            _FEWEST_PROMPTS if IS_IMAGE in sample else _FEWEST_SAMPLES
        ):
            break
    return chosen


def made_up_answers(
    bundle: Bundle, settings: Settings, samples: Sequence[Sample]
) -> list[np.ndarray]:
    """What the decoder of a model with several graphs reads for each sample."""
    if bundle.is_single:
        return []
    assert bundle.entry.path
    config = GenerationConfig([bundle.entry.path])
    if bundle.is_vision_language:
        return _answers_to_prompts(config, tokenizer_of(bundle, settings), samples)
    return _texts_after_opening(bundle, settings, config, len(samples))


def _answers_to_prompts(
    config: GenerationConfig, tokenizer: Tokenizer | None, prompts: Sequence[Sample]
) -> list[np.ndarray]:
    assert tokenizer  # it has made the prompts
    texts = text_windows("fitting", tokenizer, _DESCRIPTION_LENGTH, special_tokens=False)
    with tokenizer_errors():
        described = [tokenizer.encode(text, add_special_tokens=False).ids for text in DESCRIPTIONS]
    answers, context = [], config.context_length() or sys.maxsize
    for number, prompt in enumerate(prompts):
        choices: Sequence[Any] = described if prompt[IS_IMAGE].any() else texts
        length = max(min(_DESCRIPTION_LENGTH, context - prompt[IDS].size), 1)
        answers.append(np.array(choices[number % len(choices)][:length], np.int64))
    return answers


def _texts_after_opening(
    bundle: Bundle, settings: Settings, config: GenerationConfig, count: int
) -> list[np.ndarray]:
    """An encoder-decoder's own first tokens, and then text."""
    opening: list[int] = []
    with suppress(InputError):  # a folder without configs can be rewritten all the same
        whisper = Whisper(config)  # which for any other model gives just its start token
        tokens = whisper.untimed(whisper.opening())
        opening = [min(whisper.languages.values()) if t is None else t for t in tokens]  # English
    length = min(_ANSWER_LENGTH, config.positions("decoder") or _ANSWER_LENGTH) - len(opening)
    vocabulary = Interface(bundle.steps[DECODER].proto.graph).vocabulary or 2
    texts = random_windows(vocabulary, length, count)
    if tokenizer := tokenizer_of(bundle, settings):
        with suppress(InputError):
            written = text_windows("fitting", tokenizer, length, count, special_tokens=False)
            texts = written if max(text.max() for text in written) < vocabulary else texts
    return [np.array([*opening, *texts[at % len(texts)]], np.int64) for at in range(count)]

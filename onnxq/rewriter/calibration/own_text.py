"""`--calibration self`: a causal model writes its own calibration text."""

import threading
from collections.abc import Callable
from functools import partial

import numpy as np

from onnxq.data.windows import token_samples
from onnxq.decoding.decoder import Decoder
from onnxq.errors import InputError, require, warn
from onnxq.graph import Model
from onnxq.model.interface import IDS, Interface, Sample
from onnxq.rewriter.calibration.incremental import History, IncrementalModel
from onnxq.running.probing.pieces import Values
from onnxq.running.probing.sessions import open_model
from onnxq.terminal import progress
from onnxq.threads import in_parallel

# Takes the texts [batch, length] and the position of their newest token; gives the next logits.
Step = Callable[[np.ndarray, int], np.ndarray]

_BATCH = 32
# The length of each text. Without a cache, a token costs more the later it comes.
_CACHED_LENGTH, _INCREMENTAL_LENGTH, _PLAIN_LENGTH = 256, 48, 16
_MOST_PREPACKED_BYTES = 1 << 30  # prepacking is faster, but copies weights that could stay mapped


def sample_tokens(
    model: Model,
    run: Callable[[Sample], Values],
    prefix: list[int],
    count: int,
    window: int,
    seed: int,
    provider: str = "cpu",
) -> np.ndarray:
    """At least `count` tokens, in texts that each begin with `prefix` and a random token."""
    interface = Interface(model.proto.graph)
    tokens = interface.text_inputs()
    outputs = run(next(token_samples([np.zeros(2, np.int64)], interface)))
    name = interface.logits_name(outputs)
    assert name is not None
    vocabulary = min(filter(None, (outputs[name].shape[-1], interface.vocabulary)))
    new_step, length = _stepper(model, interface, name, run, provider)
    batch = tokens.fixed_batch or _BATCH
    batches = -(-count // (batch * min(length, window)))
    length = min(length, max(-(-count // (batch * batches)), _PLAIN_LENGTH))
    length = min(tokens.fixed_length or length, window)
    batches = -(-count // (batch * length))
    abandoned = threading.Event()  # so that Ctrl-C does not wait for the texts to end

    def write(index: int) -> np.ndarray:
        random, step = np.random.default_rng([seed, index]), new_step()
        ids = np.zeros((batch, length), np.int64)
        ids[:, : len(prefix)] = prefix
        # Left to start by itself, a chat model writes the same few openings.
        ids[:, len(prefix)] = random.integers(vocabulary, size=batch)
        for position in range(length - 1):
            if abandoned.is_set():
                break
            logits = step(ids if tokens.fixed_length else ids[:, : position + 1], position)
            if position >= len(prefix):
                ids[:, position + 1] = _draw(logits[:, :vocabulary], random)
            advance(1)
        return ids.ravel()

    with progress("Sampling text", batches * (length - 1)) as advance:
        try:
            return np.concatenate(in_parallel(write, range(batches)))
        finally:
            abandoned.set()


def _draw(logits: np.ndarray, random: np.random.Generator) -> np.ndarray:
    logits = logits.astype(np.float32)
    highest = logits.max(axis=1, keepdims=True)
    if not np.isfinite(highest).all():
        raise InputError("the model's logits hold NaN or infinity, so it cannot sample text")
    totals = np.cumsum(np.exp(logits - highest), axis=1, dtype=np.float64)
    return (totals < random.random((len(logits), 1)) * totals[:, -1:]).sum(axis=1)


def _stepper(
    model: Model, interface: Interface, logits: str, run: Callable[[Sample], Values], provider: str
) -> tuple[Callable[[], Step], int]:
    """The cheapest way to continue texts, as a maker of fresh steps, and the length it affords."""
    if not interface.text_inputs().cache:
        incremental = IncrementalModel(model, logits)

        def new_incremental_step() -> Step:
            history: History = {}
            return partial(incremental.step, history=history)

        if _agrees(new_incremental_step(), interface, logits, run):
            return new_incremental_step, _INCREMENTAL_LENGTH
        warn("this graph is slow to sample from, so the texts that it writes are short")

    options = require("onnxruntime", "cpu").SessionOptions()
    if sum(file.stat().st_size for file in model.files) > _MOST_PREPACKED_BYTES:
        options.add_session_config_entry("session.disable_prepacking", "1")
    session, ports = open_model(model, provider, options)

    def new_step() -> Step:
        decoder = Decoder(session, ports)
        return lambda ids, position: decoder.step(ids[:, position, None])[:, -1]

    return new_step, _CACHED_LENGTH if interface.text_inputs().cache else _PLAIN_LENGTH


def _agrees(step: Step, interface: Interface, logits: str, run: Callable[[Sample], Values]) -> bool:
    """Whether the shortcut gives what the graph itself does."""
    text = np.array([2, 0, 1])
    sample = next(token_samples([text], interface))
    ids, fixed = sample[IDS], interface.text_inputs().fixed_length
    try:
        steps = [step(ids if fixed else ids[:, : at + 1], at) for at in range(len(text))]
    except InputError:
        return False
    expected = run(sample)[logits][0, len(text) - 1].astype(np.float32)
    tolerance = 0.02 * np.std(expected[np.isfinite(expected)])
    return bool(np.allclose(steps[-1][0], expected, rtol=2e-3, atol=tolerance))

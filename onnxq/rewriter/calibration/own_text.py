"""`--calibration self`: a causal model writes its own calibration text."""

import threading
from collections.abc import Callable

import numpy as np

from onnxq.data.windows import token_samples
from onnxq.decoding import Continuation, Loop, decode
from onnxq.decoding.sampler import Sampler, Sampling
from onnxq.decoding.steps import Graph, GraphSteps, Steps
from onnxq.errors import InputError, require, warn
from onnxq.graph import Model
from onnxq.model.interface import Interface, Sample
from onnxq.rewriter.calibration.incremental import IncrementalModel
from onnxq.running.probing.pieces import Values
from onnxq.running.probing.sessions import open_model
from onnxq.terminal import progress
from onnxq.threads import in_parallel

Run = Callable[[Sample], Values]

_BATCH = 32
# The length of each text. Without a cache, a token costs more the later it comes.
_CACHED_LENGTH, _INCREMENTAL_LENGTH, _PLAIN_LENGTH = 256, 48, 16
_MOST_PREPACKED_BYTES = 1 << 30  # prepacking is faster, but copies weights that could stay mapped


def sample_tokens(
    model: Model,
    run: Run,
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
    steps, length = _cheapest_steps(model, interface, name, run, provider)
    batch = tokens.fixed_batch or _BATCH
    batches = -(-count // (batch * min(length, window)))
    length = min(length, max(-(-count // (batch * batches)), _PLAIN_LENGTH))
    length = min(tokens.fixed_length or length, window)
    batches = -(-count // (batch * length))
    abandoned = threading.Event()  # so that Ctrl-C does not wait for the texts to end

    def write(index: int) -> list[int]:
        texts = [_continuation(prefix, length, vocabulary, [seed, index, n]) for n in range(batch)]
        # These steps keep no state of their own, so each thread's loop can have them.
        for text in decode(Loop(steps), texts, rows=batch):
            if text.error:
                raise InputError(f"the model cannot sample text: {text.error}")
            if abandoned.is_set():
                break
            advance(1)
        return [token for text in texts for token in text.text[:length]]

    with progress("Sampling text", batches * batch * (length - max(len(prefix), 1))) as advance:
        try:
            return np.concatenate(in_parallel(write, range(batches)))
        finally:
            abandoned.set()


def _continuation(prefix: list[int], length: int, vocabulary: int, seed: list[int]) -> Continuation:
    # Left to start by itself, a chat model writes the same few openings.
    first = int(np.random.default_rng([*seed, 1]).integers(vocabulary))
    sampler = Sampler(Sampling(temperature=1.0), seed=seed)

    def choose(scores: np.ndarray, text: list[int]) -> int:
        return first if len(text) == len(prefix) else sampler.choose(scores[:vocabulary], text)

    prompt = prefix or [first]  # the loop reads a prompt just once if all of its rows have it
    return Continuation(prompt, max(length - len(prompt), 1), choose=choose)


def _cheapest_steps(
    model: Model, interface: Interface, logits: str, run: Run, provider: str
) -> tuple[Steps, int]:
    """The cheapest way to continue texts, and the length that it affords."""
    if not interface.state:
        incremental = IncrementalModel(model, logits)
        if _agrees(incremental, interface, logits, run):
            return incremental, _INCREMENTAL_LENGTH
        warn("this graph is slow to sample from, so the texts that it writes are short")

    options = require("onnxruntime", "cpu").SessionOptions()
    if sum(file.stat().st_size for file in model.files) > _MOST_PREPACKED_BYTES:
        options.add_session_config_entry("session.disable_prepacking", "1")
    steps = GraphSteps(Graph(*open_model(model, provider, options)))
    return steps, _CACHED_LENGTH if interface.state else _PLAIN_LENGTH


def _agrees(steps: Steps, interface: Interface, logits: str, run: Run) -> bool:
    """Whether the shortcut gives what the graph itself does."""
    text = np.array([2, 0, 1])
    try:
        actual = Loop(steps).score(text.tolist())[-1]
    except InputError:
        return False
    outputs = run(next(token_samples([text], interface)))
    expected = outputs[logits][0, len(text) - 1].astype(np.float32)
    tolerance = 0.02 * np.std(expected[np.isfinite(expected)])
    return bool(np.allclose(actual, expected, rtol=2e-3, atol=tolerance))

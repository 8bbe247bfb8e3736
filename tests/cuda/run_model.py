"""Compare a whole model's logits on CUDA with the CPU's, through the decoding loop.

The script is that of `onnxq doctor`'s tiny decoder: a prompt, steps, guesses and a batch. Then
texts are written as `generate_many` and lookup write them, against the same texts one token at a
time. A batch may differ by rounding. Lookup must give the same bits, or have turned itself off.
"""

import argparse
import json
import sys
import time
from pathlib import Path

import numpy as np

from onnxq.decoding import Continuation, decode, open_loop
from onnxq.diagnosis import tiny_decoder
from onnxq.diagnosis.tiny_decoder import Shape
from onnxq.model.bundle import open_bundle
from tests.cuda import pretend

# With random weights. The first has the shape of Llama 3.2 1B.
SHAPES = {"1B": Shape(16, 32, 8, 64, 8192, 128256), "tiny": Shape()}
MOST_ERROR = 0.1  # for a rewritten file, the CPU rounds activations to 8 bits


def dictate(loop, texts, rows=1, lookup=False):
    """Has the loop write each (prompt, reply). Returns each one's logits, and the seconds taken."""
    seen = [[] for _ in texts]

    def continuation(prompt, reply, logits):
        def choose(scores, text):
            logits.append(scores)
            return reply[len(text) - len(prompt)]

        return Continuation(prompt, len(reply), choose=choose)

    continuations = [continuation(*text, logits) for text, logits in zip(texts, seen, strict=True)]
    loop.rewind()
    started = time.perf_counter()
    for each in decode(loop, continuations, rows, lookup):
        if each.error:
            raise each.error
    return [np.array(logits) for logits in seen], time.perf_counter() - started


def batch_error(loop, scale):
    """Rows share a prefix, end at different steps, and give their places to later prompts."""
    draw = np.random.default_rng(0)
    stem, *parts = (
        draw.integers(loop.vocabulary, size=count).tolist()
        for count in (10, 1, 2 * scale, 4, 3 * scale, 2, 4 * scale, 3, 2 * scale)
    )
    texts = [(stem + end, reply) for end, reply in zip(parts[::2], parts[1::2], strict=True)]
    alone, together = (np.concatenate(dictate(loop, texts, rows)[0]) for rows in (1, 3))
    errors = np.linalg.norm(together - alone, axis=1) / np.linalg.norm(alone, axis=1)
    return float(errors.max())


def lookup_figures(loop, scale):
    """The reply is the prompt with a false start, so passes of each size come, and one fails."""
    prompt = np.random.default_rng(1).permutation(min(loop.vocabulary, 256))[:40].tolist()
    reply = [*prompt[:3], prompt[0], *prompt[1:]] * scale
    texts, results = [(prompt, reply[: 36 * scale])], {}
    for lookup in (False, True) * min(scale, 2):  # the second time, all is captured already
        results[lookup] = dictate(loop, texts, lookup=lookup)
    (plain, plain_seconds), (guessed, seconds) = results.values()
    return {
        "runs": loop.checks_guesses,
        "same_bits": bool(np.array_equal(plain, guessed)),
        "gain": plain_seconds / seconds,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help=f"a rewritten causal model, or one of {', '.join(SHAPES)}")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    pretend.install()
    shape = SHAPES.get(options.model)
    model = tiny_decoder.build(shape) if shape else open_bundle(options.model, rewritten=True)
    errors = tiny_decoder.logit_errors(model, capture=True)
    loop, scale = open_loop(model, "cuda"), 1 if options.model == "tiny" else 4
    errors["in batches of several lengths, against lone texts"] = batch_error(loop, scale)
    for when, error in errors.items():
        print(f"{error:8.3%} {when}")
    lookup = lookup_figures(loop, scale)
    state = f"gains {lookup['gain']:.2f}× on a copy" if lookup["runs"] else "turned itself off"
    print(f"lookup {state}, and {'changes no' if lookup['same_bits'] else 'CHANGES the'} logits")
    if options.json:
        figures = {"model": options.model, "errors": errors, "lookup": lookup}
        options.json.write_text(json.dumps(figures))
    return int(not (lookup["same_bits"] and all(error <= MOST_ERROR for error in errors.values())))


if __name__ == "__main__":
    sys.exit(main())

"""Small graphs in ONNX's text form, and data whose channels are correlated, as real ones are."""

import numpy as np
import onnx
from onnx import numpy_helper

SENTENCE = "the a small model reads short text and guesses next word its weights are rounded"


def graph(text, **arrays):
    """An array given as a shape becomes a random weight."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> g {text}')
    random = np.random.default_rng(0)
    for name, value in arrays.items():
        if isinstance(value, tuple):
            value = (random.standard_normal(value) / value[0] ** 0.5).astype(np.float32)
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return model


def linear(**arrays):
    return graph(
        "(float[n, 64] x) => (float[n, 64] y) { y = MatMul(x, w) }", **{"w": (64, 64)} | arrays
    )


def bigram(table, length="t", batch="b"):
    """A language model whose logits are a row of `table`."""
    ports = f"(int64[{batch}, {length}] input_ids) => (float[{batch}, {length}, v] logits)"
    return graph(ports + "{ logits = Gather(table, input_ids) }", table=table.astype(np.float32))


def correlated(rows, width=64, seed=0):
    """Every seed draws from the same distribution."""
    mixing = np.random.default_rng(99).standard_normal((width, width))
    mixing *= np.geomspace(1, 0.01, width)[:, None]
    return (np.random.default_rng(seed).standard_normal((rows, width)) @ mixing).astype(np.float32)


def prose(lines, seed=0):
    words = np.random.default_rng(seed).choice(SENTENCE.split(), (lines, 9))
    return "".join(" ".join(line) + ".\n" for line in words)

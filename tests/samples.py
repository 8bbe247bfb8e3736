"""Text, and data whose channels are correlated, as real ones are."""

import numpy as np

SENTENCE = "the a small model reads short text and guesses next word its weights are rounded"


def correlated(rows, width=64, seed=0):
    """Every seed draws from the same distribution."""
    mixing = np.random.default_rng(99).standard_normal((width, width))
    mixing *= np.geomspace(1, 0.01, width)[:, None]
    return (np.random.default_rng(seed).standard_normal((rows, width)) @ mixing).astype(np.float32)


def prose(lines, seed=0):
    words = np.random.default_rng(seed).choice(SENTENCE.split(), (lines, 9))
    return "".join(" ".join(line) + ".\n" for line in words)

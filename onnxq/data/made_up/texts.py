"""The text that onnxq ships, prose and code, and random tokens for a model with no tokenizer.

`fitting.txt` is for choosing codes and `checking.txt` for judging them, so they share no passage.
"""

import re
from importlib.resources import files
from itertools import islice

import numpy as np
from tokenizers import Tokenizer

from onnxq.data.windows import token_windows

_COMMON_TOKENS = 200  # about equally likely; from there on, likelihood falls as 1 / id


def passages(purpose: str) -> list[str]:
    """`purpose` is "fitting" or "checking"."""
    return files(__package__).joinpath(f"{purpose}.txt").read_text("utf-8").strip().split("\n\n")


def sentences() -> list[str]:
    """Those of the prose that is for checking. Code is what has several lines."""
    prose = " ".join(passage for passage in passages("checking") if "\n" not in passage)
    return re.split(r'(?<=[.!?]) (?=[A-Z"])', prose)


def text_windows(
    purpose: str,
    tokenizer: Tokenizer,
    length: int,
    most: int | None = None,
    special_tokens: bool = True,
) -> list[np.ndarray]:
    text = "\n\n".join(passages(purpose))
    return list(
        islice(token_windows([[text]], tokenizer, length, special_tokens=special_tokens), most)
    )


def random_windows(vocabulary: int, length: int, count: int) -> list[np.ndarray]:
    """Tokenizers tend to number their commonest tokens first, so the ids follow Zipf's law."""
    shares = np.random.default_rng(0).random((count, length))
    ids = _COMMON_TOKENS * ((1 + vocabulary / _COMMON_TOKENS) ** shares - 1)
    return list(ids.astype(np.int64))

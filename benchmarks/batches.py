"""What batches and lookup gain over writing one token of one reply at a time.

    python benchmarks/batches.py MODEL [--threads 2] [--rounds 3] [--json FILE]

MODEL is a rewritten chat model, or its folder. The two ways take turns, and each speed is the
median of the rounds. It includes reading the prompts, and for the batches also loading the model.
"""

import argparse
import inspect
import itertools
import json
import statistics
import textwrap
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import onnxq
from onnxq.terminal import print_table

SUBJECTS = ("tides", "bread", "chess", "volcanoes", "bees", "bridges", "jazz", "glaciers")
FORMS = (
    "Tell me about {}.",
    "Write a short story for children in which {} play a part.",
    "What are three things that most people get wrong about {}? Explain each with an example.",
    "I have to give a talk on {} tomorrow, to people who know nothing of it. How should I begin?",
)
QUESTIONS = [form.format(subject) for subject, form in itertools.product(SUBJECTS, FORMS)]
EDITS = [
    f"Rename `text` to `passage` in this code, and give all of it back.\n\n```python\n{code}```"
    for code in map(inspect.getsource, (textwrap.indent, textwrap.shorten, textwrap.fill))
]

TOKENS = 96  # the most in a reply

Replies = list[dict[str, Any]]


def one_by_one(chat: onnxq.Chat, prompts: list[str]) -> Replies:
    replies = []
    for prompt in prompts:
        chat.reset()
        replies.append(chat.send(prompt))
    return replies


def race(plain: Callable[[], Replies], other: Callable[[], Replies], rounds: int) -> dict[str, Any]:
    speeds: tuple[list[float], ...] = ([], [])
    written: list[list[list[int]]] = [[], []]
    for _, (side, way) in itertools.product(range(rounds), enumerate((plain, other))):
        started = time.perf_counter()
        written[side] = [reply["token_ids"] for reply in way()]
        speeds[side].append(sum(map(len, written[side])) / (time.perf_counter() - started))
    return {
        "plain_tokens_per_second": statistics.median(speeds[0]),
        "tokens_per_second": statistics.median(speeds[1]),
        "same_replies": sum(first == second for first, second in zip(*written, strict=True)),
        "replies": len(written[0]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, help="write the figures there too")
    options = parser.parse_args()
    settings = {"threads": options.threads, "max_new_tokens": TOKENS}

    def chat(prompts: list[str], lookup: bool = False) -> Callable[[], Replies]:
        """A new one for each work, so that both sides have the same tokens cached."""
        return partial(one_by_one, onnxq.Chat(options.model, lookup=lookup, **settings), prompts)

    batched = partial(onnxq.generate_many, options.model, QUESTIONS, lookup=False, **settings)
    results = {"32 prompts, in batches": race(chat(QUESTIONS), batched, options.rounds)}
    for name, prompts in (("edits of code", EDITS), ("new prose", QUESTIONS[::5])):
        results[f"{name}, with lookup"] = race(chat(prompts), chat(prompts, True), options.rounds)

    columns = ["plain tokens/s", "tokens/s", "gain", "same replies"]
    rows = []
    for name, result in results.items():
        before, after = result["plain_tokens_per_second"], result["tokens_per_second"]
        same = f"{result['same_replies']} of {result['replies']}"
        rows.append([name, f"{before:.0f}", f"{after:.0f}", f"{after / before:.2f}×", same])
    print_table(["work", *columns], rows, right=columns)
    if options.json:
        options.json.write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()

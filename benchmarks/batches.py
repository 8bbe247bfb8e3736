"""What batches and lookup gain over writing one token of one reply at a time.

SmolLM2-135M's default file answers 32 questions with 96 greedy tokens each, ignoring its end token:
in batches, one by one, and on OpenVINO GenAI's continuous batching with INT4 weights in groups of
32. None of these uses lookup. Lookup is timed on three edits of code in the prompt, which this
small model mostly copies unchanged, and on new prose. The sides take turns, and each speed is the
median of three rounds, with the reading of the prompts and without loading. OpenVINO's packages are
installed into the store, as they need an older transformers.
"""

import inspect
import itertools
import json
import site
import statistics
import subprocess
import sysconfig
import textwrap
import time
import venv
from collections.abc import Callable
from functools import partial
from pathlib import Path

from store import THREADS, Store, Table

from onnxq.decoding import Continuation, decode
from onnxq.decoding.generator import Generator
from onnxq.generation.text import TextStream
from onnxq.model.bundle import open_bundle
from onnxq.model.chat_template import find_chat_template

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
ROUNDS, TOKENS, EDIT_TOKENS, BATCH = 3, 96, 192, 16
# optimum-intel's own requirements, less torchvision, which would bring a torch for CUDA.
OPENVINO_PACKAGES = ("openvino-genai", "nncf", "optimum~=2.3.0", "transformers<5.16", "requests")

Replies = list[list[int]]
Way = Callable[[], tuple[Replies, float]]  # gives its replies, and the seconds that they took


def openvino_python(store: Store) -> Path:
    def install(folder: Path) -> None:
        venv.create(folder, with_pip=False)
        # What it does not pin, such as torch and pip, comes from this environment.
        packages = sysconfig.get_path("purelib", vars={"base": folder})
        Path(packages, "outer.pth").write_text("\n".join(site.getsitepackages()))
        pip = [folder / "bin" / "python", "-m", "pip", "install", "--quiet"]
        subprocess.run([*pip, *OPENVINO_PACKAGES], check=True)
        subprocess.run([*pip, "--no-deps", "optimum-intel==2.4.0"], check=True)

    return store.made("openvino", install) / "bin" / "python"


def openvino_folder(store: Store) -> Path:
    def export(folder: Path) -> None:
        command = [openvino_python(store), "-m", "optimum.commands.optimum_cli", "export"]
        options = ["--task", "text-generation-with-past", "--weight-format", "int4"]
        options += ["--group-size", "32", "--ratio", "1"]
        model = ["--model", store.checkpoint("smol")]
        subprocess.run([*command, "openvino", *model, *options, folder], check=True)

    return store.made("smol/openvino", export)


def openvino(store: Store, prompts: Replies, limit: int) -> tuple[Replies, float]:
    script = Path(__file__).with_name("openvino_batch.py")
    job = {"folder": str(openvino_folder(store)), "threads": THREADS}
    job |= {"prompts": prompts, "limit": limit}
    command = [openvino_python(store), script]
    done = subprocess.run(command, input=json.dumps(job), stdout=subprocess.PIPE, text=True)
    done.check_returncode()
    return json.loads(done.stdout)


def ours(
    generator: Generator, prompts: Replies, limit: int, rows: int, ends: bool, lookup: bool
) -> tuple[Replies, float]:
    generator.loop.rewind()
    started = time.perf_counter()
    texts = [Continuation(ids, limit, generator.ends if ends else ()) for ids in prompts]
    streams = {text: TextStream(generator.tokenizer, [], [], None) for text in texts}
    for text in decode(generator.loop, texts, rows, lookup):
        streams[text].add(text.tokens[-1])
    return [text.tokens for text in texts], time.perf_counter() - started


def race(ways: dict[str, Way], rounds: int) -> dict[str, tuple[Replies, float]]:
    """Each way's replies, and its tokens a second."""
    speeds: dict[str, list[float]] = {name: [] for name in ways}
    written = {}
    for _, (name, way) in itertools.product(range(rounds), ways.items()):
        written[name], seconds = way()
        speeds[name].append(sum(map(len, written[name])) / seconds)
    return {name: (written[name], statistics.median(speeds[name])) for name in ways}


def rows_of(work: str, results: dict[str, tuple[Replies, float]]) -> Table:
    """The first way over each of the others."""
    (_, (replies, speed)), *others = results.items()
    rows = []
    for name, (their_replies, their_speed) in others:
        if "OpenVINO" not in name and their_replies != replies:
            raise RuntimeError(f"{work}: the replies differ from those written {name}")
        rows.append(
            [work, f"{speed:.0f}", name, f"{their_speed:.0f}", f"{speed / their_speed:.2f}×"]
        )
    return rows


def prepare(store: Store) -> None:
    store.rewrite("smol")
    openvino_folder(store)


def tables(store: Store, quick: bool) -> dict[str, Table]:
    generator = Generator(open_bundle(store.rewrite("smol")), threads=THREADS)
    template = find_chat_template(generator.places, generator.tokenizer)
    questions, edits = (
        [template.encode([{"role": "user", "content": text}], None, {}) for text in texts]
        for texts in (QUESTIONS, EDITS)
    )
    rounds, limit, edit_limit = (1, 4, 16) if quick else (ROUNDS, TOKENS, EDIT_TOKENS)
    many = partial(ours, generator, questions, limit, ends=False, lookup=False)
    ways = {
        "in batches": partial(many, rows=BATCH),
        "one by one": partial(many, rows=1),
        "on OpenVINO GenAI, in batches": partial(openvino, store, questions, limit),
    }
    rows = rows_of(f"{len(questions)} prompts, in batches", race(ways, rounds))
    for work, prompts, most in (
        ("Edits of code, with lookup", edits, edit_limit),
        ("New prose, with lookup", questions[::5], limit),
    ):
        alone = partial(ours, generator, prompts, most, rows=1, ends=True)
        ways = {"with": partial(alone, lookup=True), "with no lookup": partial(alone, lookup=False)}
        rows += rows_of(work, race(ways, rounds))
    return {"batches": [["Work", "Tokens a second", "Against", "Tokens a second", "Gain"], *rows]}

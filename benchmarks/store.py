"""The folder in which the benchmarks keep their files and scores, so that each is made once.

Delete an entry's folder to have it made anew.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Table = list[list[str]]  # the heading, and then each row, as cells of Markdown
THREADS = 2

MODELS = {
    "smol": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "distilgpt2": "distilbert/distilgpt2",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "sst2": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "dinov2": "facebook/dinov2-small",
    "resnet": "microsoft/resnet-50",
    "whisper": "openai/whisper-tiny",
    "smolvlm": "HuggingFaceTB/SmolVLM-256M-Instruct",
}


def current_commit() -> str:
    command = ["git", "-C", Path(__file__).parent, "rev-parse", "--short=7", "HEAD"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def run_module(*arguments: object) -> dict[str, float]:
    """Runs `python -m ARGUMENTS`, and returns what that cost."""
    command = [sys.executable, "-m", *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    printed = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{' '.join(command)} failed: {printed[-2000:]}")
    cpu_seconds = usage.ru_utime + usage.ru_stime
    print(f"{cpu_seconds:.0f} CPU s: {' '.join(command[2:])}", file=sys.stderr)
    return {"cpu_seconds": cpu_seconds, "peak_bytes": 1024 * usage.ru_maxrss}


def made(folder: Path, make: Callable[[Path], object]) -> Path:
    """`folder`, filled by `make` unless an earlier run finished doing so."""
    if not (folder / "finished").exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        make(folder)
        (folder / "finished").touch()
    return folder


def model_bytes(folder: Path) -> int:
    """The graphs and weights in a folder, without its tokenizer and settings."""
    return sum(file.stat().st_size for file in (*folder.glob("*.onnx*"), *folder.glob("*.gguf")))


def megabytes(count: float) -> str:
    return f"{count / 1e6:.1f} MB"


@dataclass
class Store:
    folder: Path
    score_commits: set[str] = field(default_factory=set)  # of the scores that were asked for

    def data(self, name: str) -> Path:
        """An input that no script can fetch. docs/performance.md lists them."""
        path = self.folder / "data" / name
        if not path.exists():
            raise FileNotFoundError(f"{path} is missing: docs/performance.md says what it is")
        return path

    def made(self, name: str, make: Callable[[Path], object]) -> Path:
        return made(self.folder / name, make)

    def checkpoint(self, model: str) -> Path:
        from huggingface_hub import snapshot_download

        kinds = ["*.json", "*.safetensors", "*.txt"]
        return Path(snapshot_download(MODELS[model], allow_patterns=kinds))

    def export(self, model: str) -> Path:
        """The folder that `onnxq export` writes."""
        command = ("onnxq", "export", MODELS[model], "-o")
        return self.made(f"{model}/float", lambda folder: run_module(*command, folder))

    def rewrite(self, model: str, *flags: str | Path) -> Path:
        """The folder that `onnxq rewrite` writes with these flags. A lone graph is model.onnx."""
        source = self.export(model)
        words = [flag.name if isinstance(flag, Path) else flag.lstrip("-") for flag in flags]
        name = re.sub(r"[^\w.-]", "_", "-".join(words)) or "default"

        def write(folder: Path) -> None:
            output = folder / "model.onnx" if (source / "model.onnx").exists() else folder
            cost = run_module("onnxq", "rewrite", source, "-o", output, *flags)
            (folder / "cost.json").write_text(json.dumps(cost))

        return self.made(f"{model}/{name}", write)

    def score(self, candidate: Path, name: str, measure: Callable[[], Any]) -> Any:
        """What `measure` returns, as JSON. It is kept in the folder that it describes."""
        file = candidate / f"score-{name}.json"
        if not file.exists():
            file.write_text(json.dumps({"commit": current_commit(), "score": measure()}))
        kept = json.loads(file.read_text())
        self.score_commits.add(kept["commit"])
        return kept["score"]

"""The runtimes that race.py times. Each has a process of its own, and imports only itself.

`prefill` reads a prompt and `step` feeds back the last pick. Both return the greedy next token.
"""

import contextlib
import ctypes
import io
import json
import re
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np


class Onnxq:
    """The loop that `onnxq generate` uses."""

    def __init__(self, file: Path, provider: str, threads: int, slots: int) -> None:
        from onnxq.decoding import open_loop
        from onnxq.model.bundle import open_bundle

        self._loop = open_loop(open_bundle(file), provider, threads=threads)

    def reset(self, slots: int) -> None:
        self._loop.rewind()
        self._loop.reserve(slots)

    def prefill(self, ids: list[int]) -> int:
        self._loop.append(ids)
        return self._loop.greedy()

    def step(self, token: int) -> int:
        return self.prefill([token])

    def step_error(self) -> float:
        """How far the last step's logits are from those of the same text read as a prompt."""
        stepped, text = self._loop.logits().astype(np.float32), list(self._loop.tokens)
        self._loop.rewind()
        self._loop.append(text)
        whole = self._loop.logits().astype(np.float32)
        return float(np.linalg.norm(stepped - whole) / np.linalg.norm(whole))


class Genai:
    def __init__(
        self, folder: Path, provider: str, threads: int, slots: int, **settings: Any
    ) -> None:
        if provider == "cuda":
            import onnxruntime

            onnxruntime.preload_dlls()
        import onnxruntime_genai

        self._genai, self._search = onnxruntime_genai, settings.get("search", {})
        session = {"intra_op_num_threads": threads, **settings.get("session", {})}
        unlikely = json.loads((folder / "genai_config.json").read_text())["model"]["vocab_size"] - 1
        model = {"eos_token_id": unlikely, "decoder": {"session_options": session}}
        config = self._genai.Config(str(folder))
        config.overlay(json.dumps({"model": model}))
        self._model = self._genai.Model(config)

    def reset(self, slots: int) -> None:
        self._generator = None  # frees the last one's cache first
        parameters = self._genai.GeneratorParams(self._model)
        parameters.set_search_options(max_length=slots + 2, do_sample=False, **self._search)
        self._generator = self._genai.Generator(self._model, parameters)

    def prefill(self, ids: list[int]) -> int:
        self._generator.append_tokens(ids)
        return self.step(0)

    def step(self, token: int) -> int:
        self._generator.generate_next_token()  # it keeps the last pick itself
        return int(self._generator.get_next_tokens()[0])


class LlamaCpp:
    """Through its C functions, so that llama-cpp-python adds no time and no memory."""

    def __init__(
        self, file: Path, provider: str, threads: int, slots: int, **settings: int
    ) -> None:
        import llama_cpp

        self._llama = llama = llama_cpp
        llama._logger.set_verbose(False)
        llama.llama_backend_init()
        model = llama.llama_model_load_from_file(bytes(file), llama.llama_model_default_params())
        options = llama.llama_context_default_params()
        settings |= {"n_ctx": slots, "n_threads": threads, "n_threads_batch": threads}
        for name, value in settings.items():
            setattr(options, name, value)
        self._context = llama.llama_init_from_model(model, options)
        self._vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))

    def reset(self, slots: int) -> None:
        self._llama.llama_memory_clear(self._llama.llama_get_memory(self._context), False)

    def prefill(self, ids: list[int]) -> int:
        llama = self._llama
        tokens = (llama.llama_token * len(ids))(*ids)
        if status := llama.llama_decode(self._context, llama.llama_batch_get_one(tokens, len(ids))):
            raise RuntimeError(f"llama_decode returned {status}")
        logits = llama.llama_get_logits_ith(self._context, -1)
        return int(np.ctypeslib.as_array(logits, (self._vocabulary,)).argmax())

    def step(self, token: int) -> int:
        return self.prefill([token])

    def all_logits(self, ids: list[int]) -> np.ndarray:
        """Those of every token of a new text."""
        llama = self._llama
        self.reset(len(ids))
        tokens = (llama.llama_token * len(ids))(*ids)
        batch = llama.llama_batch_get_one(tokens, len(ids))
        batch.logits = (ctypes.c_int8 * len(ids))(*[True] * len(ids))
        if status := llama.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        logits = llama.llama_get_logits(self._context)
        return np.ctypeslib.as_array(logits, (len(ids), self._vocabulary)).copy()


_loaded: Any = None
_token = 0


def load(kind: type, *arguments: Any, **settings: Any) -> None:
    global _loaded
    _loaded = kind(*arguments, **settings)


def prefill(length: int, room: int) -> float:
    """Tokens a second, on a new random prompt."""
    global _token
    ids = np.random.default_rng(0).integers(100, 10000, length).tolist()
    _loaded.reset(length + room)
    started = time.perf_counter()
    _token = _loaded.prefill(ids)
    return length / (time.perf_counter() - started)


def decode(steps: int) -> float:
    """Tokens a second, at the median of the next steps."""
    global _token
    seconds = []
    for _ in range(steps):
        if _token < 0:
            raise RuntimeError("the logits are not finite")
        started = time.perf_counter()
        _token = _loaded.step(_token)
        seconds.append(time.perf_counter() - started)
    return 1 / statistics.median(seconds)


def step_error() -> float:
    return _loaded.step_error()


def peak_bytes() -> int:
    """The most that this process has had resident, mapped weights included."""
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])


def command(*arguments: object) -> dict[str, Any]:
    """What an `onnxq` command prints with --json, and its peak memory."""
    from onnxq.cli import main

    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
        main([*map(str, arguments), "--json"])
    return json.loads(printed.getvalue()) | {"peak_bytes": peak_bytes()}

"""`onnxq.Embedder`: the vectors that sentence-transformers gives, without it and without torch."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from onnxq.arguments import checked_arguments
from onnxq.errors import InputError, suggestion, warn
from onnxq.hosts.sentence_head import SentenceHead, normalized
from onnxq.hosts.sentence_tokenizer import NO_LIMIT, SentenceTokenizer
from onnxq.hosts.text_session import POOLED, TextSession
from onnxq.model.config_files import read_config
from onnxq.model.interface import IDS, MASK
from onnxq.model.sentence_modules import Step, read_steps
from onnxq.terminal import progress

_BATCHES_SORTED = 64  # at a time, so that the tokens in memory do not go with the number of texts
_QUIET_BATCHES = 8  # so few show no progress unless it is asked for


class Embedder:
    """A text embedder's ONNX file or folder, with its tokenizer and sentence-transformers' files.

    `prompts`, `default_prompt_name`, `max_seq_length` and `truncate_dim` may be read and set.
    """

    @checked_arguments
    def __init__(
        self, model: str | os.PathLike[str], *, provider: str = "cpu", threads: int | None = None
    ) -> None:
        self._session = session = TextSession(model, provider, threads)
        self._steps = read_steps(session.path)[1:]
        if not self._steps and POOLED in session.interface.results:
            warn(
                f"there is no modules.json beside {session.path}, so its prompts and its "
                "max_seq_length may be missing too: copy the original's small files"
            )
        elif not self._steps:
            pooling = {"pooling_mode": session.assumed_pooling()}
            self._steps = [Step("Pooling", PurePosixPath(), pooling)]
        settings = read_config(session.path, "config_sentence_transformers.json")
        self.prompts: dict[str, str] = {"query": "", "document": ""} | (
            settings.get("prompts") or {}
        )
        self.default_prompt_name: str | None = settings.get("default_prompt_name")
        self.truncate_dim: int | None = settings.get("truncate_dim")
        self._graph_width = self.truncate_dim or NO_LIMIT  # an export cuts its vectors to this
        self._tokenizer = SentenceTokenizer(session.path)
        self.max_seq_length = min(self._tokenizer.longest, session.inputs.fixed_length or NO_LIMIT)

    @checked_arguments
    def encode(
        self,
        texts: str | Iterable[Any],
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        batch_size: int = 32,
        show_progress_bar: bool | None = None,
        normalize_embeddings: bool = False,
        truncate_dim: int | None = None,
    ) -> np.ndarray:
        """float32 [texts, width], in the order given; or [width] for a lone string."""
        listed = [texts] if isinstance(texts, str) else list(texts)
        for number, text in enumerate(listed, start=1):
            if not isinstance(text, str):
                raise InputError(f"text {number} is a {type(text).__name__}, not a string")
        width = self.truncate_dim if truncate_dim is None else truncate_dim
        if batch_size < 1 or (width is not None and width < 1):
            raise InputError("batch_size and truncate_dim must be at least 1")
        prompt = self._prompt(prompt_name) if prompt is None else prompt
        includes_prompt = not self._steps or self._steps[0].config.get("include_prompt", True)
        skipped = (
            0 if includes_prompt else self._tokenizer.prompt_length(prompt, self.max_seq_length)
        )
        if show_progress_bar is None:
            show_progress_bar = len(listed) > _QUIET_BATCHES * batch_size

        vectors = None
        shown = progress("Embedding", len(listed)) if show_progress_bar else nullcontext(None)
        with shown as advance:
            # With no texts, one is run all the same, to learn the width.
            for numbers, rows in self._batches(listed or ["a"], prompt, batch_size):
                batch = self._vectors(rows, skipped, width or NO_LIMIT)
                if vectors is None:
                    vectors = np.empty((len(listed) or 1, batch.shape[1]), np.float32)
                vectors[numbers] = normalized(batch) if normalize_embeddings else batch
                if advance:
                    advance(len(rows))
        assert vectors is not None
        return vectors[0] if isinstance(texts, str) else vectors[: len(listed)]

    def encode_query(self, texts: str | Iterable[str], **options: Any) -> np.ndarray:
        """`encode`, with the model's prompt for queries."""
        options.setdefault("prompt_name", "query")
        return self.encode(texts, **options)

    def encode_document(self, texts: str | Iterable[str], **options: Any) -> np.ndarray:
        """`encode`, with the model's prompt for documents."""
        options.setdefault("prompt_name", "document")
        return self.encode(texts, **options)

    def _prompt(self, name: str | None) -> str:
        name = self.default_prompt_name if name is None else name
        if name is not None and name not in self.prompts:
            raise InputError(f"the model has no prompt '{name}'.{suggestion(name, self.prompts)}")
        return "" if name is None else self.prompts[name] or ""

    def _batches(
        self, texts: Sequence[str], prompt: str, size: int
    ) -> Iterator[tuple[list[int], list[list[int]]]]:
        """The texts' numbers and tokens. A batch's texts are of like length, to spare padding."""
        for first in range(0, len(texts), size * _BATCHES_SORTED):
            group = [prompt + text for text in texts[first : first + size * _BATCHES_SORTED]]
            rows = self._tokenizer.tokens(group, self.max_seq_length)
            order = sorted(range(len(rows)), key=lambda index: -len(rows[index]))
            for start in range(0, len(order), size):
                chosen = order[start : start + size]
                yield [first + index for index in chosen], [rows[index] for index in chosen]

    def _vectors(self, rows: list[list[int]], skipped: int, width: int) -> np.ndarray:
        session, lengths = self._session, [len(row) for row in rows]
        mask = np.arange(max(*lengths, 1)) < np.array(lengths)[:, None]
        ids = np.full(mask.shape, self._tokenizer.padding)
        ids[mask] = [token for row in rows for token in row]
        sample = {IDS: ids, MASK: mask}
        if POOLED in session.interface.results and not skipped and width <= self._graph_width:
            return session.run(POOLED, sample)[:, :width]
        if session.states is None:
            raise InputError(
                f"{session.path} has no output for each token, which this pooling needs"
            )
        return self._head(session.run(session.states, sample), lengths, skipped)[:, :width]

    @cached_property
    def _head(self) -> SentenceHead:
        return SentenceHead(self._session.path, self._steps)

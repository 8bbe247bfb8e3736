"""From texts to tokens, as sentence-transformers' Transformer module makes them."""

from functools import cache
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, normalizers

from onnxq.data.windows import leading_text
from onnxq.errors import InputError
from onnxq.model.config_files import read_config
from onnxq.model.tokenizer import load_tokenizer, tokenizer_errors

NO_LIMIT = 1 << 30  # transformers saves a huge number for a tokenizer without one

_OLDER_CONFIGS = ("roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")


class SentenceTokenizer:
    def __init__(self, model: Path) -> None:
        names = (f"sentence_{family}_config.json" for family in ("bert", *_OLDER_CONFIGS))
        module = next(filter(None, (read_config(model, name) for name in names)), {})
        _check_plain(module)
        overrides = module.get("processor_kwargs") or module.get("tokenizer_args") or {}
        config = read_config(model, "tokenizer_config.json") | overrides
        positions = read_config(model, "config.json").get("max_position_embeddings")
        limits = [n for n in (config.get("model_max_length"), positions) if n and n > 0]
        stated = overrides.get("model_max_length") or module.get("max_seq_length")
        self.longest = int(stated or min([*limits, NO_LIMIT]))

        self._tokenizer = tokenizer = load_tokenizer(model)
        if module.get("do_lower_case"):
            steps = filter(None, (normalizers.Lowercase(), tokenizer.normalizer))
            tokenizer.normalizer = normalizers.Sequence(list(steps))
        pad = config.get("pad_token")
        self.padding = (tokenizer.token_to_id(pad) if isinstance(pad, str) else None) or 0
        self._side = config.get("truncation_side", "right")
        self._cutting = cache(self._new_cutting)

    def _new_cutting(self, length: int) -> Tokenizer:
        tokenizer = Tokenizer.from_str(self._tokenizer.to_str())
        tokenizer.enable_truncation(length, direction=self._side)
        return tokenizer

    def tokens(self, texts: list[str], length: int) -> list[list[int]]:
        if self._side == "right":
            texts = [leading_text(self._tokenizer, text, length) for text in texts]
        with tokenizer_errors():
            return [encoding.ids for encoding in self._cutting(length).encode_batch_fast(texts)]

    def prompt_length(self, prompt: str, length: int) -> int:
        """With the special tokens before it, and without one after it."""
        (ids,) = self.tokens([prompt], length) if prompt else ([],)
        last = self._tokenizer.get_added_tokens_decoder().get(ids[-1]) if ids else None
        return len(ids) - bool(last and last.special)


def _check_plain(module: dict[str, Any]) -> None:
    """Refuse the settings that would give other tokens than ours."""
    keys = ("processing_kwargs", "query_expansion", "query_length", "document_length")
    unusual = [key for key in keys if module.get(key)]
    if "message" in (module.get("modality_config") or {}):
        unusual.append("a chat template")
    if module.get("transformer_task", "feature-extraction") != "feature-extraction":
        unusual.append(f"the task {module['transformer_task']}")
    if unusual:
        raise InputError(
            f"the model uses {unusual[0]}, which Embedder does not follow: "
            "try onnxq.sentence_transformer"
        )

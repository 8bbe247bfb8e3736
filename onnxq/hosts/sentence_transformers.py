"""`onnxq.sentence_transformer`: the library's own model, with our session as its transformer."""

import os
from typing import Any

from onnxq.errors import InputError, require
from onnxq.hosts.text_session import POOLED, TextSession
from onnxq.model.config_files import find_file, listed_modules, read_config
from onnxq.model.interface import MASK

_library = require("sentence_transformers", "sentence-transformers")  # names the extra if absent

import torch  # noqa: E402
from sentence_transformers.sentence_transformer import modules  # noqa: E402

_MODEL_SETTINGS = ("prompts", "default_prompt_name", "similarity_fn_name", "truncate_dim")


def sentence_transformer(
    model: str | os.PathLike[str], *, provider: str = "cpu", threads: int | None = None
) -> Any:
    """A `SentenceTransformer` for an ONNX file or folder. It encodes, but cannot train or save."""
    session = TextSession(model, provider, threads)
    config = find_file(session.path, "config.json")
    if config is None:
        raise InputError(f"there is no config.json beside {session.path}: copy the original's")
    if session.states is None:
        raise InputError(f"{session.path} has no output for each token: use onnxq.Embedder")
    folder, listed = str(config.parent), listed_modules(session.path)
    if not listed and POOLED in session.interface.results:
        raise InputError(
            f"there is no modules.json beside {session.path}, to say how it pools: "
            "export the model again, or use onnxq.Embedder"
        )

    first = _Transformer.load(folder, local_files_only=True, model_kwargs={"session": session})
    rest = [_module_class(kind).load(folder, subfolder=str(place)) for kind, place in listed[1:]]
    if not listed:
        rest = [modules.Pooling(first.get_embedding_dimension(), session.assumed_pooling())]
    settings = read_config(session.path, "config_sentence_transformers.json")
    options = {key: settings[key] for key in _MODEL_SETTINGS if settings.get(key)}
    return _library.SentenceTransformer(modules=[first, *rest], device="cpu", **options).eval()


def _module_class(path: str) -> Any:
    """Only the library's own, since a path in a model's file must not choose what is imported."""
    found = getattr(modules, path.rpartition(".")[2], None)
    if not path.startswith("sentence_transformers.") or not hasattr(found, "load"):
        raise InputError(f"the module {path} is not one of sentence-transformers' own")
    return found


class _Transformer(modules.Transformer):
    """Tokenizes as ever, but loads no torch weights."""

    def _load_model(self, _: str, task: str, config: Any, *__: Any, **options: Any) -> Any:
        if task != "feature-extraction":
            raise InputError(
                f"the model's task is {task}, and only feature-extraction is supported"
            )
        return _Backbone(options["session"], config)


class _Backbone(torch.nn.Module):
    device = torch.device("cpu")  # of the tensors that it takes and gives, on any provider

    def __init__(self, session: TextSession, config: Any) -> None:
        super().__init__()
        self._session, self.config = session, config

    def forward(self, **features: Any) -> dict[str, torch.Tensor]:
        names = ("input_ids", MASK, "token_type_ids")
        sample = {name: features[name].cpu().numpy() for name in names if name in features}
        states = self._session.run(str(self._session.states), sample)
        return {"last_hidden_state": torch.from_numpy(states).to(features["input_ids"].device)}

    def save_pretrained(self, *_: Any, **__: Any) -> None:
        raise InputError(
            f"an ONNX model cannot be saved from here: copy {self._session.path.parent}"
        )

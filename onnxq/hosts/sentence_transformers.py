"""`onnxq.sentence_transformer`: the library's own model, with our session as its transformer."""

import os
from types import ModuleType
from typing import Any

from onnxq.errors import InputError, require
from onnxq.hosts.text_session import POOLED, TextSession
from onnxq.model.config_files import find_file, listed_modules, read_config

_MODEL_SETTINGS = ("prompts", "default_prompt_name", "similarity_fn_name", "truncate_dim")


def sentence_transformer(
    model: str | os.PathLike[str], *, provider: str = "cpu", threads: int | None = None
) -> Any:
    """A `SentenceTransformer` for an ONNX file or folder. It encodes, but cannot train or save."""
    library = require("sentence_transformers", "sentence-transformers")
    from onnxq.hosts.session_transformer import SessionTransformer, modules  # loads torch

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

    first = SessionTransformer.load(
        folder, local_files_only=True, model_kwargs={"session": session}
    )
    rest = [
        _module_class(modules, kind).load(folder, subfolder=str(place))
        for kind, place in listed[1:]
    ]
    if not listed:
        rest = [modules.Pooling(first.get_embedding_dimension(), session.assumed_pooling())]
    settings = read_config(session.path, "config_sentence_transformers.json")
    options = {key: settings[key] for key in _MODEL_SETTINGS if settings.get(key)}
    return library.SentenceTransformer(modules=[first, *rest], device="cpu", **options).eval()


def _module_class(modules: ModuleType, path: str) -> Any:
    """Only the library's own, since a path in a model's file must not choose what is imported."""
    found = getattr(modules, path.rpartition(".")[2], None)
    if not path.startswith("sentence_transformers.") or not hasattr(found, "load"):
        raise InputError(f"the module {path} is not one of sentence-transformers' own")
    return found

"""sentence-transformers' Transformer module, with a session in place of the torch model."""

from typing import Any

import torch
from sentence_transformers.sentence_transformer import modules

from onnxq.errors import InputError
from onnxq.hosts.text_session import TextSession
from onnxq.model.interface import MASK


class SessionTransformer(modules.Transformer):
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

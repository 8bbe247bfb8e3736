"""The options of one reply, checked before any model is loaded."""

import math
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onnxq.arguments import checked_arguments
from onnxq.decoding.sampler import Sampling
from onnxq.errors import InputError


@dataclass(frozen=True)
class Request:
    max_new_tokens: int
    sampling: Sampling
    seed: int | None  # None for greedy decoding
    overrides: Mapping[str, Any]  # of the model's generation config
    stops: tuple[str, ...]
    tools: Sequence[Any] | None
    template_args: Mapping[str, Any] | None
    on_text: Callable[[str], object] | None

    def why_cut(self, limit: int) -> str:
        """What stopped a reply that reached `limit` tokens."""
        return "max_new_tokens" if limit == self.max_new_tokens else "context_length"


@checked_arguments
def make_request(
    *,
    max_new_tokens: int = 256,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    repetition_penalty: float | None = None,
    seed: int | None = None,
    stop: str | Sequence[str] | None = None,
    tools: Sequence[Any] | None = None,
    template_args: Mapping[str, Any] | None = None,
    on_text: Callable[[str], object] | None = None,
) -> Request:
    if max_new_tokens < 1:
        raise InputError(f"max_new_tokens must be at least 1; got {max_new_tokens}")
    if seed is not None and seed < 0:
        raise InputError(f"the seed must be 0 or more; got {seed}")
    if repetition_penalty is not None and not 0 < repetition_penalty < math.inf:
        raise InputError(f"the repetition penalty must be above 0; got {repetition_penalty}")
    stops = (stop,) if isinstance(stop, str) else tuple(stop or ())
    if "" in stops:
        raise InputError("a stop string is empty")
    if temperature is None:
        temperature = 0.0 if top_k is None and top_p is None else 1.0
    if seed is None:
        seed = secrets.randbits(32)  # reported, so that a run can be repeated
    return Request(
        max_new_tokens=max_new_tokens,
        sampling=Sampling(temperature, top_k, top_p),
        seed=seed if temperature else None,
        overrides={} if repetition_penalty is None else {"repetition_penalty": repetition_penalty},
        stops=stops,
        tools=tools,
        template_args=template_args,
        on_text=on_text,
    )

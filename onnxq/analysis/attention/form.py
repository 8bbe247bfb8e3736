"""The inputs and attributes of ai.onnxq Attention and CrossAttention. See docs/ops.md."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

PASTS = ("past_key", "past_value")
INPUTS = (
    *("query", "key", "value", *PASTS, "mask", "bias"),
    *("cos", "sin", "positions", "query_gain", "key_gain", "last", "total", "sinks"),
)
CROSS_INPUTS = ("query", "key", "value", "mask", "bias")
LARGEST_HEAD = 256
OPSET = 11  # the op's function body needs Range, Round and axes that count from the end
SCALE_BYTES = 4  # after the codes of an 8-bit cache's row


@dataclass(frozen=True)
class AttentionForm:
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    causal: bool = False
    window: int = 0
    softcap: float = 0.0
    interleaved: bool = False
    epsilon: float | None = None  # of the query's and key's norms
    cache: str = ""  # or "float16" or "int8"
    compute: str = ""  # or "int16"
    # The kernel reads these two off the shape of cos. A body must know them beforehand.
    rotary_size: int = 0
    per_token: bool = False

    def attributes(self) -> dict[str, Any]:
        """Those that differ from the op's defaults."""
        fields = asdict(self)
        del fields["rotary_size"], fields["per_token"]
        return {
            name: int(value) if isinstance(value, bool) else value
            for name, value in fields.items()
            if value or (name in ("scale", "epsilon") and value is not None)
        }

    def cache_type(self, dtype: np.dtype) -> np.dtype:
        return np.dtype(self.cache) if self.cache else dtype

    @property
    def cache_width(self) -> int:
        return self.head_size + (SCALE_BYTES if self.cache == "int8" else 0)

"""The roles of a token model's inputs, going by the names that the common exporters give them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from onnxq.model.image_spans import Images, grid_positions, is_image, put_features
from onnxq.model.ports import Port, Ports
from onnxq.model.state import State

# The inputs that the loop adds for attention: the last slot in use, and the count of slots.
LAST, TOTAL = "onnxq.last_slot", "onnxq.total_slots"
PAST_LENGTH = "onnxq.past_length"  # for the nodes that would read it off the cache's shape
SCORED = "onnxq.scored"  # the new tokens whose logits are wanted, counted back from the last
TABLE_PREFIX = "onnxq.table."  # of the tables that it adds, and feeds itself
# The inputs through which images replace the embeddings of their placeholder tokens.
FEATURES, IS_IMAGE = "onnxq.image_features", "onnxq.is_image"

_ROLES = {
    "ids": ("input_ids", "ids", "tokens", "token_ids", "idx"),
    "mask": ("attention_mask", "input_mask", "mask", "decoder_attention_mask"),
    "positions": ("position_ids", "positions"),
    "token_types": ("token_type_ids", "segment_ids"),
    "cache_position": ("cache_position",),
    "use_cache": ("use_cache_branch",),
    "logits_to_keep": ("num_logits_to_keep", "logits_to_keep"),
    "last": (LAST,),
    "total": (TOTAL,),
    "past_length": (PAST_LENGTH,),
    "scored": (SCORED,),
    "features": (FEATURES,),
    "is_image": (IS_IMAGE,),
}


@dataclass(frozen=True)
class TokenInputs:
    """The part of an `Interface` that only a model that reads tokens has."""

    ids: Port
    state: tuple[State, ...]
    others: tuple[Port, ...]  # required inputs of no known role, such as an encoder's output
    mask: Port | None = None
    positions: Port | None = None
    token_types: Port | None = None
    cache_position: Port | None = None
    use_cache: Port | None = None
    logits_to_keep: Port | None = None
    last: Port | None = None
    total: Port | None = None
    past_length: Port | None = None
    scored: Port | None = None
    features: Port | None = None
    is_image: Port | None = None

    @property
    def fixed_batch(self) -> int | None:
        return self.ids.size(0)

    @property
    def fixed_length(self) -> int | None:
        return self.ids.size(1)

    @property
    def has_grid_positions(self) -> bool:
        """Whether the positions are [3, batch, tokens], as Qwen-VL's are."""
        return self.positions is not None and len(self.positions.shape) == 3

    @property
    def shares_positions(self) -> bool:
        """Whether one row of positions serves the whole batch."""
        port = self.positions
        return port is not None and (len(port.shape) == 1 or port.size(-2) == 1)

    @property
    def has_fixed_steps(self) -> bool:
        """Whether a step needs only its token and slot, so that no input grows with the text."""
        rest = self.mask, self.token_types, self.cache_position, self.use_cache, self.logits_to_keep
        return self.last is not None and not any((*rest, self.past_length, *self.others))

    def feeds(self, ids: ArrayLike, mask: ArrayLike | None = None) -> dict[str, np.ndarray]:
        """All but `others` for a first run over `ids` [batch, length]; `mask` is 0 at padding."""
        ids = np.atleast_2d(ids)
        mask = np.ones_like(ids) if mask is None else np.atleast_2d(mask)
        return self.step_feeds(ids, mask) | self.initial_state(len(ids))

    def step_feeds(
        self, ids: np.ndarray, mask: np.ndarray, images: Sequence[Images] = ()
    ) -> dict[str, np.ndarray]:
        """All but the state and `scored`. `mask` covers the earlier tokens and then `ids`.

        `images` are those of the first rows, which then have no padding on the left.
        """
        total = mask.shape[1]
        past = total - ids.shape[1]
        in_image = np.zeros(ids.shape, bool)
        for row, spans in enumerate(images):
            in_image[row] = is_image(spans, past, total)
        has_images = any(images) and in_image.any()
        values = (
            # A placeholder may lie past the end of the table.
            (self.ids, np.where(in_image, 0, ids) if has_images else ids),
            (self.mask, mask),
            (self.positions, self.positions and self._positions(mask, past, images)),
            (self.token_types, in_image),
            (self.cache_position, np.arange(past, total)),
            (self.use_cache, np.array([past > 0])),
            (self.logits_to_keep, one_value(ids.shape[1], self.logits_to_keep)),
            (self.last, np.full(len(ids), total - 1)),
            (self.total, total),
            (self.past_length, [past]),
            (self.is_image, in_image[..., None] if has_images else [[[False]]]),
            (self.features, self._features(ids.shape if has_images else (1, 1), past, images)),
        )
        return {
            port.name: np.asarray(value, port.dtype, order="C") for port, value in values if port
        }

    def _positions(self, mask: np.ndarray, past: int, images: Sequence[Images]) -> np.ndarray:
        positions = np.maximum(np.cumsum(mask, axis=1) - 1, 0)[:, past:]
        if self.has_grid_positions:
            positions = np.stack([positions] * 3)
            for row, spans in enumerate(images):
                if spans:
                    positions[:, row] = grid_positions(spans, past, mask.shape[1])
        if self.positions and len(self.positions.shape) == 1:
            return positions[0]
        return positions[..., :1, :] if self.shares_positions else positions

    def _features(
        self, shape: tuple[int, ...], past: int, images: Sequence[Images]
    ) -> np.ndarray | None:
        if not self.features:
            return None
        features = np.zeros((*shape, self.features.size(2) or 1), self.features.dtype)
        for embeddings, spans in zip(features, images, strict=False):
            put_features(embeddings, spans, past)
        return features

    def initial_state(self, batch: int) -> dict[str, np.ndarray]:
        return {state.past.name: state.initial(batch) for state in self.state}


def one_value(value: int, port: Port | None) -> np.ndarray:
    """Exporters declare a count either as a scalar or as a list of one."""
    return np.full([1] * len(port.shape), value, port.dtype) if port else np.array(value)


def find_token_inputs(inputs: Ports, state: tuple[State, ...]) -> TokenInputs | None:
    """None if no input is a matrix of token ids."""
    pasts = {carried.past.name for carried in state}
    left = {
        name: port
        for name, port in inputs.items()
        if name not in pasts and not name.startswith(TABLE_PREFIX)
    }
    roles = {
        role: left.pop(name)
        for role, names in _ROLES.items()
        if (name := next((name for name in names if name in left), None))
    }
    if "ids" not in roles:
        matrices = [p for p in left.values() if p.dtype.kind in "iu" and len(p.shape) == 2]
        matrices = [port for port in matrices if not port.name.endswith("grid_thw")]  # of images
        if len(matrices) != 1:
            return None
        roles["ids"] = left.pop(matrices[0].name)
    if len(roles["ids"].shape) != 2:
        return None
    return TokenInputs(state=state, others=tuple(left.values()), **roles)

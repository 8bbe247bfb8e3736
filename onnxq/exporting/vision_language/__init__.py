"""A vision-language model as three graphs: vision encoder, embedding, and decoder.

Files, inputs and outputs have the names that published ONNX folders use.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from onnxq.exporting import causal, pretrained
from onnxq.exporting.pretrained import BATCH, LENGTH, TOKEN_AXES
from onnxq.exporting.subject import Subject, Trial, run_both
from onnxq.exporting.support import refuse
from onnxq.exporting.vision_language import decoders, encoders, qwen
from onnxq.model.interface import EMBEDDINGS, IDS

_TEXT_ONLY = "Export its text side alone with --text-only"


class _Family(NamedTuple):
    encoder: Callable[[Any], Subject]
    decoder: type[causal.Decoder]


_FAMILIES = {
    "idefics3": _Family(encoders.tiles_subject, decoders.FromEmbeddings),
    "smolvlm": _Family(encoders.tiles_subject, decoders.FromEmbeddings),
    "llava": _Family(encoders.squares_subject, decoders.FromEmbeddings),
    "gemma3": _Family(encoders.squares_subject, decoders.Gemma3),
    "qwen2_vl": _Family(partial(qwen.patches_subject, grid="grid_thw"), decoders.QwenVL),
    "qwen2_5_vl": _Family(partial(qwen.patches_subject, grid="image_grid_thw"), decoders.QwenVL),
}
_LLAVA_TOWERS = ("clip_vision_model", "siglip_vision_model")


def reads_images(config: Any, cls: Any) -> bool:
    """Whether the class writes text about images, with a decoder that reads both."""
    is_listed = cls.__name__ == MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(config.model_type)
    # A text model is listed there too, if a vision-language one is built on its config.
    has_tower = getattr(config, "vision_config", None) is not None
    return is_listed and (has_tower or config.get_text_config() is not config)


def check_family(config: Any) -> None:
    if config.model_type not in _FAMILIES:
        reason = f"of the models that read images, onnxq exports {', '.join(_FAMILIES)}"
        refuse(config, reason, _TEXT_ONLY)
    tower = config.vision_config.model_type
    if config.model_type == "llava" and tower not in _LLAVA_TOWERS:
        refuse(config, f"its vision encoder is {tower}, not CLIP or SigLIP", _TEXT_ONLY)


def subjects(model: Any, cache: bool) -> list[Subject]:
    """The vision encoder, the embedding and the decoder."""
    family = _FAMILIES[model.config.model_type]
    decoder = causal.decoder_subject(family.decoder(model), cache)
    return [family.encoder(model), _embedding_subject(model), decoder]


def _embedding_subject(model: Any) -> Subject:
    embedding = model.get_input_embeddings()

    def trials(session: Any) -> Iterator[Trial]:
        for case, shape in {"one token": (1, 1), "batch": (3, 7)}.items():
            ids = pretrained.random_tokens(model, *shape)
            yield from run_both(session, subject, case, {IDS: ids})

    subject = Subject(
        model,
        inputs={IDS: pretrained.random_tokens(model, BATCH, LENGTH)},
        outputs=[EMBEDDINGS],
        call=lambda values: [embedding(*values)],
        trials=trials,
        axes=dict.fromkeys((IDS, EMBEDDINGS), TOKEN_AXES),
    )
    return subject

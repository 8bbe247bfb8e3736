"""Which 4-bit format a config describes. Every other format is refused by its name."""

from dataclasses import dataclass
from typing import Any, NoReturn

from onnxq.errors import InputError, warn
from onnxq.model.config_files import read_config

AWQ, GPTQ, GPTQ_V2, COMPRESSED_TENSORS = "awq", "gptq", "gptq_v2", "compressed-tensors"
MXFP4 = "mxfp4"

# Early writers left config.json alone and put their settings in a file of their own.
_SIDE_FILES = {"quantize_config.json": GPTQ, "quant_config.json": AWQ}
# Each of AutoRound's names for a packing that is another format's.
_AUTO_ROUND_PACKINGS = {
    "auto": GPTQ,
    "auto_round:auto_gptq": GPTQ,
    "auto_round:gptq": GPTQ,
    "auto_round:gptq:exllamav2": GPTQ,
    "auto_round": GPTQ_V2,
    "auto_round:gptqmodel": GPTQ_V2,
    "auto_round:auto_awq": AWQ,
    "auto_round:awq": AWQ,
}
_ACTIVATIONS_STAY_FLOAT = (
    "the checkpoint also quantizes activations or the cache; the export keeps them float"
)
SETTINGS_KEYS = ("quantization_config", "compression_config")

Settings = dict[str, Any]


@dataclass(frozen=True)
class Format:
    name: str
    group_sizes: tuple[int, ...]  # those that the config names; a weight's shapes choose one
    borrows: bool = False  # whether GPTQ v1's "less one" was taken from whole words
    symmetric: bool = False  # whether the config calls any GPTQ layer symmetric


def recognise(source: str, config: Settings) -> Format | None:
    """The format of the checkpoint with this config.json, or None for a float model."""
    places = [place for place in (config, config.get("text_config")) if isinstance(place, dict)]
    given = (place[key] for place in places for key in SETTINGS_KEYS if place.get(key))
    settings: Settings = next(given, {})
    for name, method in _SIDE_FILES.items():
        if not settings and (side := read_config(source, name)):
            settings = {"quant_method": method} | side
    if not settings:
        return None
    readers = {
        AWQ: _awq,
        GPTQ: _gptq,
        COMPRESSED_TENSORS: _compressed_tensors,
        MXFP4: lambda _: Format(MXFP4, ()),
        "auto-round": _auto_round,
        "intel/auto-round": _auto_round,
    }
    try:
        method = str(settings.get("quant_method") or settings.get("method") or "unnamed").lower()
        if method not in readers:
            _refuse(f"the quantization method '{method}'")
        return readers[method](settings)
    except (AttributeError, TypeError) as error:
        raise InputError(f"the quantization_config of {source} is malformed: {error}") from error


def _refuse(what: str) -> NoReturn:
    raise InputError(
        f"{what} is not supported. onnxq reads 4-bit integer weights packed as AWQ (gemm), "
        "GPTQ (v1 or v2) or compressed-tensors (pack-quantized), and experts in MXFP4"
    )


def _check_bits(bits: Any, method: str) -> None:
    if bits != 4:
        _refuse(f"{bits}-bit {method}")


def _named_packing(settings: Settings, keys: tuple[str, ...], known: tuple[str, ...]) -> str | None:
    """Writers name the packing under different keys; an unknown name under any of them wins."""
    names = [str(settings[key]).lower() for key in keys if settings.get(key)]
    return next((name for name in names if name not in known), names[0] if names else None)


def _check_plain_words(settings: Settings, method: str) -> None:
    if (word := settings.get("pack_dtype") or "int32") not in ("int32", "torch.int32"):
        _refuse(f"{method} packed into {word}")
    for feature in ("adapter", "rotation", "rotation_config", "spinquant_config"):
        if settings.get(feature):
            _refuse(f"{method} with the '{feature}' setting")


def _with_overrides(settings: Settings) -> list[Settings]:
    """The settings of the whole model, and those that GPTQModel and AutoRound give some layers."""
    overrides = [*(settings.get("dynamic") or {}).values()]
    overrides += (settings.get("extra_config") or {}).values()
    return [settings, *(override for override in overrides if isinstance(override, dict))]


def _group_sizes(groups: list[Settings]) -> tuple[int, ...]:
    sizes = (group.get(key) for group in groups for key in ("group_size", "q_group_size"))
    return tuple(dict.fromkeys(size for size in sizes if isinstance(size, int) and size > 0))


def _awq(settings: Settings) -> Format:
    _check_bits(settings.get("bits", settings.get("w_bit", 4)), "AWQ")
    packing = _named_packing(settings, ("version", "format", "checkpoint_format"), ("gemm",))
    if settings.get("backend") == "llm-awq":
        packing = "llm-awq"
    if packing not in (None, "gemm"):
        _refuse(f"AWQ's '{packing}' packing")
    _check_plain_words(settings, "AWQ")
    return Format(AWQ, _group_sizes(_with_overrides(settings)))


def _gptq(settings: Settings) -> Format:
    _check_bits(settings.get("bits", 4), "GPTQ")
    packing = _named_packing(settings, ("checkpoint_format", "format"), (GPTQ, GPTQ_V2)) or GPTQ
    if settings.get("is_marlin_format"):
        packing = "marlin"
    if packing not in (GPTQ, GPTQ_V2):
        _refuse(f"GPTQ's '{packing}' packing")
    _check_plain_words(settings, "GPTQ")
    writers = str((settings.get("meta") or {}).get("quantizer", ""))
    groups = _with_overrides(settings)
    symmetric = settings.get("sym", True) or any(group.get("sym") for group in groups)
    return Format(packing, _group_sizes(groups), "gptqmodel" in writers, bool(symmetric))


def _auto_round(settings: Settings) -> Format:
    packing = settings.get("packing_format") or settings.get("backend") or "auto"
    if not str(settings.get("data_type", "int")).startswith("int"):
        _refuse(f"AutoRound's '{settings['data_type']}' type")
    if packing not in _AUTO_ROUND_PACKINGS:
        _refuse(f"AutoRound's '{packing}' packing")
    if (settings.get("act_bits") or 16) < 16:
        warn(_ACTIVATIONS_STAY_FLOAT)
    if _AUTO_ROUND_PACKINGS[packing] == AWQ:
        return _awq(settings)
    return _gptq(settings | {"checkpoint_format": _AUTO_ROUND_PACKINGS[packing]})


def _compressed_tensors(settings: Settings) -> Format:
    groups = list((settings.get("config_groups") or {}).values())
    weights = [group["weights"] for group in groups if group.get("weights")]
    for group in groups:
        weight = group.get("weights") or {}
        packing = group.get("format") or settings.get("format")
        if weight.get("type", "int") != "int" or weight.get("num_bits", 4) != 4:
            kind = f"{weight.get('num_bits')}-bit {weight.get('type', 'int')}"
            _refuse(f"{kind} compressed-tensors ('{packing}')")
        if weight and packing != "pack-quantized":
            _refuse(f"compressed-tensors' '{packing}' packing")
        if weight.get("strategy") not in (None, "group", "channel", "tensor"):
            _refuse(f"compressed-tensors' '{weight['strategy']}' strategy")
    if not weights:
        _refuse(f"compressed-tensors with no quantized weights ('{settings.get('format')}')")
    if (sparsity := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        _refuse(f"compressed-tensors' '{sparsity}' packing")
    if settings.get("transform_config"):
        _refuse("compressed-tensors with a transform_config")

    rounded = (group.get(f"{side}_activations") for group in groups for side in ("input", "output"))
    if any(rounded) or settings.get("kv_cache_scheme"):
        warn(_ACTIVATIONS_STAY_FLOAT)
    return Format(COMPRESSED_TENSORS, _group_sizes(weights))

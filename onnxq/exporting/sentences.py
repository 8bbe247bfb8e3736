"""What a sentence-transformers model does after its transformer: pool, project and normalize."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import safetensors.torch
import torch
import transformers
from torch import Tensor, nn

from onnxq.errors import InputError, warn
from onnxq.exporting.quiet import first_line
from onnxq.exporting.subject import Subject, Trial, to_numpy
from onnxq.model.config_files import Source, find_file, read_config
from onnxq.model.sentence_modules import Step, pooling_modes, read_steps

EMBEDDING, STATES = "sentence_embedding", "last_hidden_state"

_SETTINGS = "config_sentence_transformers.json"


class _Unsupported(Exception):
    """Names the step that onnxq cannot follow."""


def _weighted_mean(states: Tensor, weights: Tensor, power: float = 1) -> Tensor:
    return (states * weights).sum(1) / weights.sum(1).clamp(min=1e-9) ** power


def _nth_token(states: Tensor, mask: Tensor, place: Tensor | int) -> Tensor:
    """Real tokens count from 1, so padding may be on either side."""
    return (states * (mask * (mask.cumsum(1) == place))).sum(1)


# Each takes float32 states [batch, tokens, width] and a mask [batch, tokens, 1].
_POOLINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda states, mask: _nth_token(states, mask, 1),
    "lasttoken": lambda states, mask: _nth_token(states, mask, mask.sum(1, keepdim=True)),
    "max": lambda states, mask: states.masked_fill(mask == 0, -torch.inf).amax(1),
    "mean": _weighted_mean,
    "mean_sqrt_len_tokens": lambda states, mask: _weighted_mean(states, mask, 0.5),
    "weightedmean": lambda states, mask: _weighted_mean(states, mask * mask.cumsum(1)),
}


class _Dense(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        inputs, outputs = config["in_features"], config["out_features"]
        self.linear = nn.Linear(inputs, outputs, bias=config.get("bias", True))
        path = config.get("activation_function", "torch.nn.Tanh")
        activation = getattr(nn, path.rpartition(".")[2], None)
        if not path.startswith("torch.nn.") or not isinstance(activation, type):
            raise _Unsupported(f"the activation {path}")
        self.activation = activation()
        self.residual = None
        if config.get("use_residual"):
            same = inputs == outputs
            self.residual = nn.Identity() if same else nn.Linear(inputs, outputs, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        y = self.activation(self.linear(x))
        return y if self.residual is None else y + self.residual(x)


class _Normalize(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.normalize(x.float(), dim=-1).to(x.dtype)


class _LayerNorm(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(config["dimension"])

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(x)


_LAYERS: dict[str, Callable[[dict[str, Any]], nn.Module]] = {
    "Dense": _Dense,
    "Dropout": lambda _: nn.Identity(),
    "LayerNorm": _LayerNorm,
    "Normalize": lambda _: _Normalize(),
}


class SentenceHead(nn.Module):
    """From each token's state to one vector for the text."""

    def __init__(self, modes: list[str], layers: list[nn.Module], width: int | None) -> None:
        super().__init__()
        self.modes, self.steps, self.width = modes, nn.Sequential(*layers), width

    def forward(self, states: Tensor, mask: Tensor | None) -> Tensor:
        wide = states.float()  # a long text's sum overflows float16
        weights = torch.ones_like(wide[..., :1]) if mask is None else mask[..., None].float()
        pooled = torch.cat([_POOLINGS[mode](wide, weights) for mode in self.modes], -1)
        vectors = self.steps(pooled.to(states.dtype))
        return vectors[:, : self.width] if self.width else vectors


def headless_class(source: str, config: Any, cls: Any) -> Any:
    """The library loads the bare model, though the config may name the one that was pretrained."""
    has_head = "For" in cls.__name__ or cls.__name__.endswith("HeadModel")
    if has_head and any(step.kind == "Pooling" for step in read_steps(source)):
        return transformers.MODEL_MAPPING.get(type(config), cls)
    return cls


def load_head(source: Source) -> SentenceHead | None:
    """None for any other model, and with a warning for one whose steps onnxq cannot follow."""
    steps = read_steps(source)
    if len(steps) < 2:  # a cross-encoder lists its transformer alone
        return None
    transformer, pooling, *rest = steps
    try:
        for step, kind in ((transformer, "Transformer"), (pooling, "Pooling")):
            if step.kind != kind:
                raise _Unsupported(f"the module {step.kind} in place of {kind}")
        modes = pooling_modes(pooling.config)
        if unknown := [mode for mode in modes if mode not in _POOLINGS]:
            raise _Unsupported(f"the pooling mode {unknown[0]}")
        layers = [_load_layer(source, step) for step in rest]
    except _Unsupported as step:
        warn(f"{source} uses {step}, which onnxq does not support, so there is no {EMBEDDING}")
        return None
    return SentenceHead(modes, layers, read_config(source, _SETTINGS).get("truncate_dim")).eval()


def _load_layer(source: Source, step: Step) -> nn.Module:
    if step.kind not in _LAYERS:
        raise _Unsupported(f"the module {step.kind}")
    for key in ("module_input_name", "module_output_name"):
        if step.config.get(key) not in (None, EMBEDDING):
            raise _Unsupported(f"a {step.kind} module on {step.config[key]}")
    place = f"the module {step.folder} of {source}"
    try:
        layer = _LAYERS[step.kind](step.config)
        if layer.state_dict():
            layer.load_state_dict(_weights(source, step))
    except KeyError as error:
        raise InputError(f"{place} has no config.json with {error}") from error
    except _Unsupported:
        raise
    except Exception as error:  # from safetensors, pickle or torch
        raise InputError(f"cannot load {place}: {first_line(error)}") from error
    return layer


def _weights(source: Source, step: Step) -> dict[str, Tensor]:
    if path := find_file(source, str(step.folder / "model.safetensors")):
        return safetensors.torch.load_file(path)
    if path := find_file(source, str(step.folder / "pytorch_model.bin")):
        return torch.load(path, map_location="cpu", weights_only=True)
    raise FileNotFoundError("it has no model.safetensors")


def with_sentence_embedding(subject: Subject, source: Any) -> Subject:
    """`subject` with one more output, if `source` names a sentence-transformers model."""
    head = load_head(source) if isinstance(source, str) else None
    if head is None:
        return subject
    if STATES not in subject.outputs or "input_ids" not in subject.inputs:
        warn(f"{source} gives no {STATES} from text, so there is no {EMBEDDING}")
        return subject
    _warn_of_text_changes(source)
    subject.module.add_module("sentence", head.to(subject.module.dtype))

    def call(values: list[Tensor]) -> list[Tensor]:
        outputs = subject.call(values)
        mask = dict(zip(subject.inputs, values, strict=True)).get("attention_mask")
        return [*outputs, head(outputs[subject.outputs.index(STATES)], mask)]

    def trials(session: Any) -> Iterator[Trial]:
        yield from subject.trials(session)
        inputs = {name: value.repeat(2, 2) for name, value in subject.inputs.items()}
        if "attention_mask" in inputs:
            inputs["attention_mask"][1, :3] = inputs["attention_mask"][2, -4:] = 0
        (actual,) = session.run([EMBEDDING], {k: to_numpy(v) for k, v in inputs.items()})
        yield Trial("pooled batch", EMBEDDING, actual, to_numpy(call([*inputs.values()])[-1]))

    return replace(subject, outputs=[*subject.outputs, EMBEDDING], call=call, trials=trials)


def _warn_of_text_changes(source: str) -> None:
    """The graph starts from tokens, so what the library does to the text is left to the caller."""
    settings = read_config(source, _SETTINGS)
    prompts = settings.get("prompts") or {}
    if prompt := prompts.get(settings.get("default_prompt_name")):
        warn(f"sentence-transformers puts {prompt!r} before each text for {source}: do the same")
    if read_steps(source)[1].config.get("include_prompt") is False:
        warn(f"{source} sets include_prompt to false, but {EMBEDDING} pools a prompt's tokens too")
    if read_config(source, "sentence_bert_config.json").get("do_lower_case"):
        warn(f"sentence-transformers puts each text in lower case for {source}: do the same")

"""A model with its tokenizer and generation config, which together say how a text is continued."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from onnxq.decoding import Continuation, Loop, loop_on, open_loop
from onnxq.decoding.logits_rules import Rule, logits_rules
from onnxq.decoding.sampler import Sampler, Sampling
from onnxq.errors import InputError, warn
from onnxq.model.bundle import ENCODER, Bundle
from onnxq.model.config_files import Source
from onnxq.model.generation_config import GenerationConfig
from onnxq.model.image_spans import Images
from onnxq.model.tokenizer import load_tokenizer
from onnxq.running import runtime

_DEFAULT_NEW_TOKENS = 256


@dataclass(frozen=True)
class Options:
    """How one text is decoded. What is None is left to the model's generation config."""

    max_new_tokens: int | None = None
    sampling: Sampling = field(default_factory=Sampling)
    seed: int | None = None
    repetition_penalty: float | None = None
    logprobs: bool = False


class Limit(NamedTuple):
    tokens: int  # the most new ones
    cause: str  # "max_new_tokens" or "context_length"


class Generator:
    """`model` is a bundle or a session. Its files are looked for at `tokenizer` first."""

    def __init__(
        self,
        model: Any,
        tokenizer: Source | None = None,
        provider: str = "cpu",
        threads: int | None = None,
        **loop_options: Any,
    ) -> None:
        self._model, self._threads, self._loop_options = model, threads, loop_options
        self.provider = provider
        self.is_causal = not isinstance(model, Bundle) or not model.is_encoder_decoder
        file: Source | None
        if isinstance(model, Bundle):
            file = model.entry.path
        else:
            file, self.provider = runtime.file_of(model), runtime.device_of(model).kind
            if threads is not None or provider not in ("cpu", self.provider):
                raise InputError("a session has its provider and threads already; leave them out")
        self.places = [place for place in (tokenizer, file) if place is not None]
        if not self.places:
            raise InputError("a model in memory needs a tokenizer: name its file, folder or hub id")
        self.tokenizer, self.config = load_tokenizer(self.places[0]), GenerationConfig(self.places)
        self.ends = self.config.end_tokens(self.tokenizer)

    @cached_property
    def loop(self) -> Loop:
        """Opened when first needed, so that bad input is refused without that wait."""
        if isinstance(self._model, Bundle):
            loop = open_loop(
                self._model, self.provider, threads=self._threads, **self._loop_options
            )
        else:
            loop = loop_on(self._model, **self._loop_options)
        if not loop.has_state:
            warn("the model has no KV cache, so each token rereads the whole text")
        return loop

    def open(self) -> None:
        """Open the loop now, so that its failure is not taken for that of one prompt."""
        _ = self.loop

    def check_prompt(self, ids: list[int]) -> None:
        if self.is_causal:
            vocabulary, context = self.loop.vocabulary, self._context_length()
        else:
            vocabulary = self.loop.interfaces[ENCODER].vocabulary
            context = self.config.positions("encoder")
        if vocabulary and max(ids, default=0) >= vocabulary:
            raise InputError(f"the model knows {vocabulary} tokens; the tokenizer has more")
        if context and len(ids) > context:
            raise InputError(f"the prompt has {len(ids)} tokens, and the model takes {context}")

    def continuation(self, ids: list[int], options: Options, images: Images = ()) -> Continuation:
        """The reply to a text, which a causal model continues and an encoder reads."""
        prompt, source = ids, None
        if not self.is_causal:
            prompt, source = self.config.start_tokens(), self.loop.encode([ids])
        limit = self.limit(len(prompt), options).tokens
        sampler = self.sampler(options, len(prompt), limit, source=ids)
        choose = None if sampler.is_greedy else sampler.choose
        return Continuation(prompt, limit, self.ends, choose, source, options.logprobs, images)

    def limit(self, given: int, options: Options) -> Limit:
        """How many tokens may follow the `given` first ones."""
        # transformers does not count Whisper's opening towards max_length.
        counted = 0 if self.config.model_config.get("model_type") == "whisper" else given
        wanted = options.max_new_tokens or _own_limit(self.config.settings, counted)
        if self.is_causal:
            context = self._context_length()
            room = context and context - given + 1  # the last token is never fed back
        else:
            positions = self.config.positions("decoder")
            room = positions and positions - given
        if room is not None and room < 1:
            raise InputError(f"the model has no room for a token after the first {given}")
        if room is not None and room < wanted:
            return Limit(room, "context_length")
        return Limit(wanted, "max_new_tokens")

    def why_ended(self, tokens: list[int], limit: Limit) -> str:
        """An end token that was forced at the limit was not the model's choice."""
        was_forced = len(tokens) == limit.tokens and "forced_eos_token_id" in self.config.settings
        return "end_token" if tokens[-1] in self.ends and not was_forced else limit.cause

    def sampler(
        self,
        options: Options,
        given: int,
        limit: int,
        source: Sequence[int] = (),
        more_rules: Sequence[Rule] = (),
    ) -> Sampler:
        settings = self.config.settings
        if options.repetition_penalty is not None:
            settings = settings | {"repetition_penalty": options.repetition_penalty}
        rules = logits_rules(settings, given=given, limit=limit, source=source, ends=self.ends)
        return Sampler(options.sampling, [*rules, *more_rules], options.seed)

    def _context_length(self) -> int | None:
        return min(filter(None, (self.loop.longest, self.config.context_length())), default=None)


def _own_limit(settings: Mapping[str, Any], given: int) -> int:
    """The model's max_length counts the prompt too. One that the prompt fills says nothing."""
    after_prompt = max(settings.get("max_length", 0) - given, 0)
    return settings.get("max_new_tokens") or after_prompt or _DEFAULT_NEW_TOKENS

"""The logits rules that a model's generation config asks for: transformers' logits processors.

A rule edits the next token's float32 scores in place, given the text so far. It keeps no state.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from onnxq.model.generation_config import as_list

Rule = Callable[[np.ndarray, np.ndarray], None]  # (scores, text)


def logits_rules(
    settings: Mapping[str, Any],
    *,
    given: int,
    limit: int,
    source: Sequence[int],
    ends: Collection[int],
) -> list[Rule]:
    """The rules, in transformers' order, for a text of `given` tokens that may grow by `limit`.

    `source` is what the "encoder" settings look at: the encoder's tokens, or a causal model's
    prompt. `ends` are all the tokens that would end the reply.
    """
    get, source_tokens = settings.get, np.array(source, np.int64)
    own_ends = as_list(get("eos_token_id")) or list(ends)
    rules: list[Rule] = []
    if biases := get("sequence_bias"):
        rules.append(partial(_bias, {tuple(phrase): bias for phrase, bias in biases}))
    if (penalty := get("encoder_repetition_penalty", 1)) != 1:
        rules.append(lambda scores, _: _penalize(1 / penalty, scores, source_tokens))
    if get("repetition_penalty", 1) != 1:
        rules.append(partial(_penalize, settings["repetition_penalty"]))
    if size := get("no_repeat_ngram_size"):
        rules.append(lambda scores, text: _ban_ngrams(size, text, scores, text))
    if source_size := get("encoder_no_repeat_ngram_size"):
        rules.append(partial(_ban_ngrams, source_size, source_tokens))
    if phrases := get("bad_words_ids"):
        banned = (phrase for phrase in phrases if len(phrase) > 1 or phrase[0] not in own_ends)
        rules.append(partial(_bias, {tuple(phrase): -np.inf for phrase in banned}))
    shortest = get("min_length", 0)
    if "min_new_tokens" in settings:
        shortest = given + settings["min_new_tokens"]
    if shortest > given:
        rules.append(_at(range(shortest), partial(_ban, list(ends))))
    if first := as_list(get("forced_bos_token_id")):
        rules.append(_at([1], partial(_force, first)))
    if last := as_list(get("forced_eos_token_id")):
        rules.append(_at([given + limit - 1], partial(_force, last)))
    if get("remove_invalid_values"):
        rules.append(_make_finite)
    if decay := get("exponential_decay_length_penalty"):
        rules.append(partial(_favor_ending, own_ends, given + decay[0], decay[1]))
    if suppressed := as_list(get("suppress_tokens")):
        rules.append(partial(_ban, suppressed))
    if not_first := as_list(get("begin_suppress_tokens")):
        first_choice = 2 if first and given == 1 else given
        rules.append(_at([first_choice], partial(_ban, not_first)))
    return rules


def _at(lengths: Collection[int], rule: Rule) -> Rule:
    """The rule, only while the text has one of these lengths."""
    return lambda scores, text: rule(scores, text) if len(text) in lengths else None


def _in_vocabulary(tokens: Sequence[int] | np.ndarray, scores: np.ndarray) -> np.ndarray:
    ids = np.asarray(tokens, np.int64)
    return ids[ids < len(scores)]


def _ban(tokens: Sequence[int] | np.ndarray, scores: np.ndarray, text: np.ndarray) -> None:
    scores[_in_vocabulary(tokens, scores)] = -np.inf


def _force(tokens: Sequence[int], scores: np.ndarray, text: np.ndarray) -> None:
    scores[:] = -np.inf
    scores[_in_vocabulary(tokens, scores)] = 0


def _bias(biases: Mapping[tuple[int, ...], float], scores: np.ndarray, text: np.ndarray) -> None:
    """Add each phrase's bias to its last token, if the text ends with the rest of it."""
    for (*lead, last), bias in biases.items():
        if last < len(scores) and (not lead or text[-len(lead) :].tolist() == lead):
            scores[last] += bias


def _penalize(penalty: float, scores: np.ndarray, tokens: np.ndarray) -> None:
    seen = _in_vocabulary(tokens, scores)
    values = scores[seen]
    scores[seen] = np.where(values < 0, values * penalty, values / penalty)


def _ban_ngrams(size: int, seen: np.ndarray, scores: np.ndarray, text: np.ndarray) -> None:
    """Ban each token that would complete an n-gram of `seen`."""
    if len(seen) < size or len(text) < size - 1:
        return
    ngrams, lead = sliding_window_view(seen, size), text[len(text) - size + 1 :]
    _ban(ngrams[(ngrams[:, :-1] == lead).all(axis=1), -1], scores, text)


def _make_finite(scores: np.ndarray, text: np.ndarray) -> None:
    np.nan_to_num(scores, copy=False)


def _favor_ending(
    ends: Sequence[int], start: int, factor: float, scores: np.ndarray, text: np.ndarray
) -> None:
    """Past `start` tokens, raise the end tokens' scores by more with each token."""
    if len(text) <= start:
        return
    allowed = [token for token in _in_vocabulary(ends, scores) if np.isfinite(scores[token])]
    with np.errstate(over="ignore", invalid="ignore"):
        growth = np.float32(np.float64(factor) ** (len(text) - start) - 1)
        scores[allowed] = np.nan_to_num(scores[allowed] + np.abs(scores[allowed]) * growth)

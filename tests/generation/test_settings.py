"""The generation config, its logits rules and the sampler, against transformers' own."""

import json
import random

import numpy as np
import pytest
import torch
import transformers

from onnxq import InputError, OnnxqWarning
from onnxq.decoding.logits_rules import logits_rules
from onnxq.decoding.loop import NOT_FINITE
from onnxq.decoding.sampler import Sampler, Sampling
from onnxq.model.generation_config import OBEYED, REFUSED, GenerationConfig
from tests.hub_models import BEGIN, END, tiny_model, tiny_tokenizer

# The rest of transformers' fields, by why they cannot change greedy output here.
NOT_FOR_GREEDY = {
    "read apart": "bos_token_id decoder_start_token_id eos_token_id pad_token_id",
    "sampling": "do_sample epsilon_cutoff eta_cutoff min_p temperature top_h top_k top_p typical_p",
    "beams": "diversity_penalty early_stopping length_penalty low_memory num_beam_groups num_beams "
    "num_return_sequences renormalize_logits",
    "speed": "assistant_confidence_threshold assistant_early_exit assistant_ensemble_weight "
    "assistant_lookbehind cache_config cache_implementation compile_config "
    "continuous_batching_config disable_compile is_assistant max_cache_len "
    "max_matching_ngram_size num_assistant_tokens num_assistant_tokens_schedule "
    "prefill_chunk_size prompt_lookup_num_tokens speculation_type target_lookbehind use_cache "
    "use_mtp",
    "what is returned": "output_attentions output_hidden_states output_logits output_scores "
    "return_dict_in_generate transformers_version",
}
SIZE = 8  # of the vocabulary that the rules see: small, so that n-grams repeat
RULES = {
    "sequence_bias": [[[3], -1.5], [[2, 4], 3.0], [[5, 5, 6], 9.0]],
    "encoder_repetition_penalty": 1.7,
    "repetition_penalty": 1.4,
    "no_repeat_ngram_size": 3,
    "encoder_no_repeat_ngram_size": 2,
    "bad_words_ids": [[1], [7], [3, 2]],
    "min_length": 6,
    "min_new_tokens": 2,
    "forced_bos_token_id": 4,
    "forced_eos_token_id": [1, 0],
    "remove_invalid_values": True,
    "exponential_decay_length_penalty": [3, 1.5],
    "suppress_tokens": [6, 99],
    "begin_suppress_tokens": [2, 5],
}


def config_of(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return GenerationConfig([folder])


def test_every_field_of_transformers_is_accounted_for():
    fields = {name for name in vars(transformers.GenerationConfig()) if not name.startswith("_")}
    harmless = " ".join(NOT_FOR_GREEDY.values()).split()
    assert not fields - {*OBEYED, *REFUSED, *harmless}
    assert OBEYED.keys() - RULES.keys() == {"max_length", "max_new_tokens", "stop_strings"}


def test_the_rules_give_the_scores_that_transformers_does(monkeypatch):
    model, chance, scores_of = tiny_model("llama"), random.Random(0), np.random.default_rng(0)
    made = []

    def keep_processors(*arguments, **options):
        made.append(original(*arguments, **options))
        raise StopIteration

    original = model._get_logits_processor
    monkeypatch.setattr(model, "_get_logits_processor", keep_processors)
    together = [chance.sample(list(RULES), chance.randrange(2, 9)) for _ in range(40)]
    for keys in [*([key] for key in RULES for _ in range(3)), *together]:
        settings = {key: RULES[key] for key in keys} | {"eos_token_id": 1}
        prompt = chance.choices(range(SIZE), k=chance.choice([1, 3, 8]))
        with pytest.raises(StopIteration):
            model.generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False, **settings)
        rules = logits_rules(settings, given=len(prompt), limit=12, source=prompt, ends={1})
        text = list(prompt)
        for _ in range(12):
            scores = scores_of.normal(size=SIZE).astype(np.float32)
            expected = made[-1](torch.tensor([text]), torch.tensor(scores[None]))[0].numpy()
            for rule in rules:
                rule(scores, np.array(text))
            expected, scores = np.nan_to_num(expected), np.nan_to_num(scores, nan=1e9)
            np.testing.assert_allclose(scores, expected, rtol=1e-5, atol=1e-6, err_msg=str(keys))
            text.append(chance.randrange(2, 6))


@pytest.mark.parametrize(
    ("temperature", "k", "p"), [(1.0, 99, 1.0), (0.7, 10, 1.0), (1.3, 20, 0.8)]
)
def test_tokens_are_drawn_with_transformers_probabilities(temperature, k, p):
    scores = np.random.default_rng(k).normal(size=50).astype(np.float32)
    expected = torch.from_numpy(scores)[None]
    for step in (
        transformers.TemperatureLogitsWarper(temperature),
        transformers.TopKLogitsWarper(k),
        transformers.TopPLogitsWarper(p),
    ):
        expected = step(None, expected)
    expected, sampling = expected.softmax(-1)[0].numpy(), Sampling(temperature, k, p)
    np.testing.assert_allclose(np.bincount(*sampling.candidates(scores), 50), expected, atol=1e-6)
    sampler = Sampler(sampling, seed=0)
    counts = np.bincount([sampler.choose(scores, []) for _ in range(2000)], minlength=50)
    assert not counts[expected == 0].any()
    np.testing.assert_allclose(counts / 2000, expected, atol=0.035)


def test_nan_logits_are_not_decoded():
    assert Sampler(Sampling()).choose(np.array([0, np.nan, 1]), []) == NOT_FINITE


@pytest.mark.parametrize("key", REFUSED)
def test_what_is_not_applied_is_refused_by_name(key, tmp_path):
    config_of(tmp_path, generation_config={key: REFUSED[key]}).check_supported()
    with pytest.raises(InputError, match=f"generation_config.json sets {key}"):
        config_of(tmp_path, generation_config={key: 2.5}).check_supported()


def test_a_preference_for_beams_is_told(tmp_path):
    with pytest.warns(OnnxqWarning, match="num_beams"):
        config_of(tmp_path, config={"num_beams": 4}).check_supported()


@pytest.mark.parametrize("key", OBEYED)
@pytest.mark.parametrize("value", [[-1], [[]], {"a": 1}, float("nan")])
def test_a_malformed_setting_is_named(key, value, tmp_path):
    with pytest.raises(InputError, match=f"{key} must be"):
        config_of(tmp_path, generation_config={key: value}).check_supported()


def test_config_json_counts_only_without_a_generation_config(tmp_path):
    old = {"min_length": 5, "max_length": 20, "text_config": {"repetition_penalty": 1.2}}
    settings = config_of(tmp_path, config=old).settings
    assert (settings["min_length"], settings["repetition_penalty"]) == (5, 1.2)
    assert "max_length" not in settings
    assert config_of(tmp_path, generation_config={}).settings == {}
    genai = {"search": {"repetition_penalty": 1.3, "max_length": 99}}
    assert config_of(tmp_path, genai_config=genai).settings == {"repetition_penalty": 1.3}


def test_every_files_end_tokens_count(tmp_path):
    config = config_of(
        tmp_path,
        generation_config={"eos_token_id": [5, 6]},
        config={"eos_token_id": 7, "text_config": {"eos_token_id": 8}},
        genai_config={"model": {"eos_token_id": 9}},
        tokenizer_config={"eos_token": END},
        special_tokens_map={"eos_token": {"content": BEGIN}},
    )
    assert config.end_tokens(tiny_tokenizer().backend_tokenizer) == {0, 1, 5, 6, 7, 8, 9}
    (other := tmp_path / "other").mkdir()
    config_of(other, generation_config={"eos_token_id": 4})
    assert {4, 5} < GenerationConfig([other, tmp_path]).end_tokens(
        tiny_tokenizer().backend_tokenizer
    )


@pytest.mark.parametrize(
    ("files", "length"),
    [
        ({"genai_config": {"model": {"context_length": 9}}}, 9),
        ({"config": {"text_config": {"max_position_embeddings": 7}}}, 7),
        ({"config": {"text_config": None}}, None),
    ],
)
def test_the_context_length_is_found_where_each_tool_keeps_it(files, length, tmp_path):
    assert config_of(tmp_path, **files).context_length() == length

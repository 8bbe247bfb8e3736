"""From the export to the last token, each family gives what transformers gives."""

import json
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import transformers

import onnxq
from onnxq.model.generation_config import OBEYED
from tests.differential.families import (
    CONTEXT,
    FAMILIES,
    SHARES,
    TURN_END,
    chosen,
    exported,
    share,
    words,
)
from tests.encoder_decoders.models import RATE, chirp, save_sound
from tests.graphs import ops
from tests.hub_models import VOCABULARY, tiny_tokenizer
from tests.samples import prose

NEW = 12
THRESHOLD = re.compile(
    r"sliding_window|original_max_position_embeddings|chunk_size|conv_L_cache|.*conv_kernel(_dim)?"
    r"|local_radius|global_block_size|relative_attention_(max_distance|num_buckets)"
)


def thresholds(settings):
    """The lengths at which a config says that something changes."""
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from thresholds(value)
        elif isinstance(value, int) and value and THRESHOLD.fullmatch(str(key)):
            yield value


def prompt_lengths(model):
    """Around each threshold: the reply crosses it, or the prompt ends at it or past it."""
    limit = getattr(model.config, "max_position_embeddings", CONTEXT)
    longest = limit if model.config.is_encoder_decoder else limit - NEW
    lengths = {1, 20, longest}
    for at in thresholds(model.config.to_dict()):
        lengths |= {at - NEW // 2, at - 1, at, at + 1, at + 2, 2 * at + 1}
    return sorted(length for length in lengths if 0 < length <= longest)


def random_ids(length):
    return np.random.default_rng(length).integers(8, VOCABULARY, length).tolist()


def theirs(folder, model, given, **options):
    """transformers' greedy tokens for token ids or a sound, under the folder's settings."""
    config = transformers.GenerationConfig.from_pretrained(folder)
    if isinstance(given, list):
        inputs = {"input_ids": torch.tensor([given]), "attention_mask": torch.ones(1, len(given))}
        inputs["attention_mask"] = inputs["attention_mask"].long()
    else:
        extractor = transformers.AutoFeatureExtractor.from_pretrained(folder)
        inputs = dict(extractor(given, sampling_rate=RATE, return_tensors="pt"))
    model.generation_config = config
    if model.config.model_type == "whisper":  # which leaves out its own opening
        ids = model.generate(**inputs, **options, task="transcribe", language="de")[0].tolist()
        return without_end(ids, config)
    start = 1 if model.config.is_encoder_decoder else len(given)
    return model.generate(**inputs, **options, do_sample=False)[0, start:].tolist()


def without_end(ids, config):
    """transformers drops Whisper's end token, but only if there is no list of them."""
    return ids[:-1] if ids[-1] in np.ravel(config.eos_token_id) else ids


def ours(folder, model, given, **options):
    if isinstance(given, list):
        return onnxq.generate(folder, words(given), chat=False, **options)["token_ids"]
    sound = save_sound(folder / "sound.wav", given)
    if model.config.model_type != "whisper":
        return onnxq.generate(folder, audio=sound, **options)["token_ids"]
    ids = onnxq.generate(folder, audio=sound, language="de", temperature=0, **options)["token_ids"]
    return without_end(ids, transformers.GenerationConfig.from_pretrained(folder))


@pytest.mark.parametrize("family", chosen("causal", "text", "speech"))
def test_greedy_tokens_at_each_length(family, tmp_path):
    folder, model = exported(family, tmp_path / "onnx")
    if FAMILIES[family].kind == "speech":
        inputs = [chirp(seconds) for seconds in (0.3, 0.99, 1.0)]
    else:
        inputs = [random_ids(length) for length in prompt_lengths(model)]
    expected = {len(each): theirs(folder, model, each, max_new_tokens=NEW) for each in inputs}
    assert {len(each): ours(folder, model, each, max_new_tokens=NEW) for each in inputs} == expected
    assert len({token for tokens in expected.values() for token in tokens}) > 1


@pytest.mark.parametrize("family", chosen("causal"))
def test_greedy_tokens_in_turns(family):
    """Turns of a few tokens cross each threshold in a prompt or in a reply. One turn is undone."""
    folder, model = exported(family)
    chat = onnxq.Chat(folder / "model.onnx", max_new_tokens=4)
    for turn, length in enumerate((1, 3, 9, 7, 4, 8, 2, 300, 5)):
        if turn == 7:
            del chat.messages[4:]
        reply = chat.send(words(random_ids(length)))
        text = " ".join(f"{message['content']} {TURN_END}" for message in chat.messages[:-1])
        ids = [int(word[1:]) for word in text.split()]
        assert reply["token_ids"] == theirs(folder, model, ids, max_new_tokens=4), turn


def settings_for(plain, prompt_length):
    """A value for each setting, aimed at the tokens that come without any."""
    first, later = plain[0], plain[len(plain) // 3]
    stopping = {"eos_token_id": [1, later]}
    return [
        stopping,
        {"max_new_tokens": 5},
        {"max_new_tokens": None, "max_length": prompt_length + 6},
        stopping | {"min_new_tokens": NEW - 2},
        stopping | {"min_length": prompt_length + NEW - 3},
        {"repetition_penalty": 3.0},
        {"no_repeat_ngram_size": 1},
        {"encoder_no_repeat_ngram_size": 1},
        {"encoder_repetition_penalty": 3.0},
        {"forced_bos_token_id": 209},
        {"forced_eos_token_id": 209},
        {"suppress_tokens": [first, later]},
        {"begin_suppress_tokens": [first]},
        {"bad_words_ids": [plain[:2], [later]]},
        {"sequence_bias": [[[first, 211], 50.0], [[later], -50.0]]},
        {"exponential_decay_length_penalty": [2, 4.0]},
        {"remove_invalid_values": True},
    ]


@pytest.mark.parametrize("family", chosen("causal", "text", "speech"))
def test_greedy_tokens_with_each_setting(family, tmp_path):
    folder, model = exported(family, tmp_path / "onnx")
    is_speech = FAMILIES[family].kind == "speech"
    given = chirp(0.8) if is_speech else random_ids(20)
    path = folder / "generation_config.json"
    own = json.loads(path.read_text()) | {"max_new_tokens": NEW, "_from_model_config": False}
    plain = theirs(folder, model, given, max_new_tokens=NEW)

    actual, expected = {}, {}
    for settings in settings_for(plain, 1 if model.config.is_encoder_decoder else len(given)):
        if is_speech and any(key.startswith("encoder_") for key in settings):
            continue  # these are about the source's tokens
        path.write_text(json.dumps(own | settings))
        expected[str(settings)] = theirs(folder, model, given)
        actual[str(settings)] = ours(folder, model, given)
    assert {key: (actual[key], ids) for key, ids in expected.items() if actual[key] != ids} == {}
    assert sum(tokens != plain for tokens in expected.values()) > len(expected) / 2


def test_every_obeyed_setting_is_tried():
    tried = {key for settings in settings_for([3, 4, 5], 1) for key in settings}
    assert set(OBEYED) - tried == {"stop_strings"}  # which is about text, and not about a family


def first_logits(folder, model):
    """Of the graphs alone, and of torch, for one input."""
    generator = torch.Generator().manual_seed(0)
    lone = folder / "model.onnx"
    entry = onnxq.session(lone if lone.exists() else folder / "encoder_model.onnx")
    inputs = {}
    for port in entry.get_inputs():
        length = 20 if "int" in port.type else 4000
        shape = [1, *(size if isinstance(size, int) else length for size in port.shape[1:])]
        if port.name == "input_ids":
            inputs[port.name] = torch.randint(8, VOCABULARY, shape, generator=generator)
        elif port.name == "attention_mask":
            inputs[port.name] = torch.ones(shape).long()
        else:
            inputs[port.name] = torch.randn(shape, generator=generator)
    result = entry.run(None, {name: value.numpy() for name, value in inputs.items()})[0]
    if not lone.exists():
        feeds = {"input_ids": np.array([[5, 40, 99]]), "encoder_hidden_states": result}
        if "attention_mask" in inputs:
            feeds["encoder_attention_mask"] = inputs["attention_mask"].numpy()
        result = onnxq.session(folder / "decoder_model.onnx").run(["logits"], feeds)[0]
        inputs["decoder_input_ids"] = torch.from_numpy(feeds["input_ids"])
    return result, model(**inputs).logits.detach().numpy()


@pytest.mark.parametrize("family", chosen("text", "speech", "image", "ctc"))
def test_logits_of_the_export_and_of_its_rewrite(family, tmp_path):
    folder, model = exported(family)
    is_lone = FAMILIES[family].kind == "ctc"
    onnxq.rewrite(folder, tmp_path / "model.onnx" if is_lone else tmp_path, bits=8)
    for place, tolerance in ((folder, 1e-4), (tmp_path, 0.1)):
        actual, expected = first_logits(place, model)
        assert np.linalg.norm(actual - expected) < tolerance * np.linalg.norm(expected)


@pytest.mark.filterwarnings("ignore:.*stayed uncalibrated")
@pytest.mark.parametrize("family", chosen("causal"))
def test_a_decoder_rewrites_calibrates_and_compares(family, tmp_path, texts):
    folder, _ = exported(family, tmp_path / "onnx")
    path = folder / "model.onnx"
    onnx.checker.check_model(path, full_check=True)
    tiny_tokenizer().save_pretrained(folder)
    (tmp_path / "a.txt").write_text(prose(120) + "a\n")
    plain = onnxq.rewrite(path, tmp_path / "plain.onnx", bits=4)
    assert plain["output_bytes"] < 0.45 * plain["input_bytes"]
    onnxq.rewrite(path, tmp_path / "fitted.onnx", bits=4, calibration=tmp_path / "a.txt")
    options = {"text": texts[1], "window_length": 64, "windows": 4}
    before = onnxq.compare(path, tmp_path / "plain.onnx", html=tmp_path / "a.html", **options)
    after = onnxq.compare(path, tmp_path / "fitted.onnx", cache="model", **options)
    assert after["kl"] < 0.8 * before["kl"] < 0.4
    assert 0.05 < before["sites"][0]["own_error"] < 0.25


MIXTURES = ("qwen3_moe", "mixtral", "gpt_oss", "deepseek_v3")


@pytest.mark.parametrize("family", [name for name in chosen("causal") if name in MIXTURES])
def test_experts_become_one_node_and_both_targets_write_the_same(family, tmp_path):
    path, texts = exported(family)[0] / "model.onnx", []
    for target, op, count in (("onnxq", "ExpertMatMul", 2), ("ort", "QMoE", 1)):
        output = tmp_path / target / "model.onnx"
        summary = onnxq.rewrite(path, output, bits=4, target=target, compute="float")
        onnx.checker.check_model(output, full_check=True)
        assert ops(summary.model).count(op) == count
        assert sum("router" in entry["reason"] for entry in summary["skipped"]) == 1
        skipped = [entry["name"] for entry in summary["skipped"]]
        assert not any("experts" in name and "bias" not in name for name in skipped)
        texts.append(ours(output, None, random_ids(5), max_new_tokens=6))
    assert texts[0] == texts[1]


def test_the_manual_lists_the_families_that_the_shares_hold():
    page = (Path(__file__).parents[2] / "docs" / "export.md").read_text("utf-8")
    rows = page.partition("## Families")[2].partition("| --- |")[2].partition("\n\n")[0]
    listed = {name for row in rows.splitlines()[1:] for name in row.split(" | ")[1].split(", ")}
    shared = {FAMILIES[name].title for number in range(SHARES) for name in share(number)}
    assert listed - {"BERT", "ViT"} == shared  # those two are in tests/exporting, on every run

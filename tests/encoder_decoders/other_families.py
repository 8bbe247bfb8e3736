"""The encoder-decoders that take too long for every run. Name this file to pytest to run it."""

import numpy as np
import pytest
import torch
import transformers

import onnxq
from tests.encoder_decoders.models import SETTINGS, chirp, save_sound, tiny
from tests.encoder_decoders.test_text import IDS, answer, assert_matches, distance, logits
from tests.hub_models import VOCABULARY, randomize, tiny_tokenizer

BLOCK = {"vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 96}
BLOCK |= {"num_hidden_layers": 1, "num_attention_heads": 4}
GEMMA = BLOCK | {"num_key_value_heads": 2, "head_dim": 16, "sliding_window": 5}
GEMMA |= {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
TEXT_MODELS = {
    "bart": {},
    "mbart": {},
    "marian": {"decoder_vocab_size": VOCABULARY},
    "m2m_100": {},
    "pegasus": {},
    "blenderbot": {},
    "umt5": SETTINGS["t5"],
    "longt5": SETTINGS["t5"] | {"local_radius": 3},
    "t5gemma": {"encoder": GEMMA, "decoder": GEMMA},
}


@pytest.mark.parametrize("family", TEXT_MODELS)
def test_a_text_model_equals_transformers_and_rewrites(family, tmp_path):
    model = tiny(family, **TEXT_MODELS[family])
    onnxq.export(model, tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    assert_matches(tmp_path, model)
    onnxq.rewrite(tmp_path, bits=8)
    assert distance(logits(tmp_path / "int4"), logits(tmp_path)) < 0.1


def test_without_a_cache_and_in_float16(tmp_path):
    model = tiny("bart")
    onnxq.export(model, tmp_path, dtype="float16", cache=False)
    tiny_tokenizer().save_pretrained(tmp_path)
    with pytest.warns(onnxq.OnnxqWarning, match="no KV cache"):
        assert answer(tmp_path)["cache"] is None
    with torch.no_grad():
        first = model(torch.tensor([IDS]), decoder_input_ids=torch.tensor([[0]])).logits
    assert distance(logits(tmp_path)[:, :1].astype(np.float32), first.numpy()) < 0.02


def test_moonshine_transcribes_a_waveform(tmp_path):
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2}
    sizes = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()}
    config = transformers.MoonshineConfig(
        vocab_size=VOCABULARY, hidden_size=72, intermediate_size=96, **sizes
    )
    model = randomize(transformers.MoonshineForConditionalGeneration(config))
    onnxq.export(model, tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    transformers.Wav2Vec2FeatureExtractor(do_normalize=False).save_pretrained(tmp_path)
    expected = model.generate(torch.tensor(chirp(1))[None], max_new_tokens=8)[0, 1:].tolist()
    sound = save_sound(tmp_path / "a.wav", chirp(1))
    assert onnxq.generate(tmp_path, audio=sound, max_new_tokens=8)["token_ids"] == expected


def test_trocr_exports_and_rewrites_but_does_not_generate(tmp_path):
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        transformers.ViTConfig(**BLOCK | {"hidden_size": 32}, image_size=32, patch_size=8),
        transformers.TrOCRConfig(**BLOCK, decoder_ffn_dim=96),
    )
    onnxq.export(randomize(transformers.VisionEncoderDecoderModel(config)), tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    summary = onnxq.rewrite(tmp_path)
    assert summary["output_bytes"] < summary["input_bytes"]
    with pytest.raises(onnxq.InputError, match="reads pixel_values"):
        answer(tmp_path)


def test_a_classifier_is_one_graph(tmp_path):
    model = randomize(transformers.BartForSequenceClassification(tiny("bart").config))
    ids = np.array([[*IDS, model.config.eos_token_id]])
    session = onnxq.session(onnxq.export(model, tmp_path)["output"])
    actual = session.run(["logits"], {"input_ids": ids, "attention_mask": np.ones_like(ids)})[0]
    assert distance(actual, model(torch.from_numpy(ids)).logits.detach().numpy()) < 1e-4

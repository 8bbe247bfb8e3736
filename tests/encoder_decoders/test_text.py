"""Encoder-decoders that read text, from the export to the generated answer."""

import numpy as np
import onnx
import pytest
import torch

import onnxq
from onnxq import InputError
from onnxq.decoding import open_loop
from onnxq.exporting import pipeline
from onnxq.graph import load
from onnxq.model.bundle import open_bundle
from tests.encoder_decoders.models import configure, exported, merge, tiny
from tests.hub_models import TEXT, tiny_tokenizer

PROMPT = "A small model reads"
IDS = tiny_tokenizer().encode(PROMPT)
TARGET = [0, 40, 7, 99, 250, 31]


def expected_tokens(model, **settings):
    ids = torch.tensor([IDS])
    options = {"attention_mask": torch.ones_like(ids), "do_sample": False, "max_new_tokens": 16}
    return model.generate(ids, **options, **settings)[0, 1:].tolist()


def answer(folder, **options):
    return onnxq.generate(folder, PROMPT, max_new_tokens=16, chat=False, **options)


def logits(folder, first=2):
    """Of TARGET, whose `first` tokens go through the decoder without a past."""
    loop = open_loop(open_bundle(folder), threads=1, cache="model")
    loop.rewind(source=loop.encode([IDS]))
    loop.append(TARGET[:first], scored=first)
    rows = [loop.logits(at=at).copy() for at in range(-first, 0)]
    for token in TARGET[first:]:
        loop.append([token])
        rows.append(loop.logits().copy())
    return np.array([rows])


def distance(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def assert_matches(folder, model):
    result = answer(folder)
    assert result["token_ids"] == expected_tokens(model)
    assert result["text"] == tiny_tokenizer().decode(result["token_ids"], skip_special_tokens=True)
    with torch.no_grad():
        whole = model(torch.tensor([IDS]), decoder_input_ids=torch.tensor([TARGET])).logits
    assert distance(logits(folder), whole.numpy()) < 1e-5


def test_greedy_output_equals_transformers():
    assert_matches(*exported("t5"))


def test_an_export_has_optimums_names_and_each_weight_once():
    folder, model = exported("t5")
    cache = [f"0.{side}.{part}" for side in ("decoder", "encoder") for part in ("key", "value")]
    ports = {
        "encoder_model": (["input_ids", "attention_mask"], ["last_hidden_state"]),
        "decoder_model": (
            ["input_ids", "encoder_hidden_states", "encoder_attention_mask"],
            ["logits", *(f"present.{name}" for name in cache)],
        ),
        "decoder_with_past_model": (
            ["input_ids", "encoder_attention_mask", *(f"past_key_values.{n}" for n in cache)],
            ["logits", *(f"present.{name}" for name in cache[:2])],
        ),
    }
    for name, (inputs, outputs) in ports.items():
        onnx.checker.check_model(folder / f"{name}.onnx", full_check=True)
        graph = load(folder / f"{name}.onnx").proto.graph
        assert [[v.name for v in side] for side in (graph.input, graph.output)] == [inputs, outputs]
    assert (folder / "shared.onnx.data").stat().st_size < 4 * model.num_parameters()


@pytest.mark.parametrize(
    "settings",
    [
        {"no_repeat_ngram_size": 2, "forced_bos_token_id": 9},
        {"repetition_penalty": 3.0, "forced_eos_token_id": 1},
        {"eos_token_id": "first", "min_length": 6},
        {"eos_token_id": "first", "min_new_tokens": 3},
        {"suppress_tokens": "all"},
        {"begin_suppress_tokens": "all"},
        {"bad_words_ids": "pair"},
    ],
)
def test_the_generation_config_is_obeyed(settings, tmp_path):
    folder, model = exported("t5", tmp_path / "t5")
    plain = expected_tokens(model)
    taken = {"first": plain[0], "all": plain[:-1], "pair": [plain[:2]]}
    settings = {key: taken.get(value, value) for key, value in settings.items()}
    configure(folder, **settings)
    assert answer(folder)["token_ids"] == expected_tokens(model, **settings) != plain


@pytest.mark.parametrize("target", ["onnxq", "ort", "qdq"])
def test_a_rewrite_stores_each_weight_once(target, tmp_path):
    folder, model = exported("t5")
    planned = onnxq.rewrite(folder, tmp_path, target=target, bits=8, dry_run=True)
    summary = onnxq.rewrite(folder, tmp_path, target=target, bits=8)
    assert summary["output_bytes"] == sum(path.stat().st_size for path in tmp_path.glob("*.onnx*"))
    assert planned["output_bytes"] == pytest.approx(summary["output_bytes"], rel=0.01)
    sizes = [parameter.numel() for parameter in model.parameters()]
    assert summary["quantized_weights"] == sum(size for size in sizes if size >= 1024)
    assert (tmp_path / "shared.onnx.data").stat().st_size < 1.2 * model.num_parameters()
    assert 1e-4 < distance(logits(tmp_path), logits(folder)) < 0.1


@pytest.mark.filterwarnings("ignore:.*(stayed uncalibrated|calibration data)")
@pytest.mark.filterwarnings("error:.*cannot be calibrated")
def test_calibration_reaches_inside_a_merged_decoder(tmp_path):
    folder = merge(exported("t5", tmp_path / "merged")[0])
    assert distance(logits(folder), logits(exported("t5")[0])) < 1e-6
    (tmp_path / "a.txt").write_text("\n".join(TEXT.split(". ")))
    summary = onnxq.rewrite(folder, calibration=tmp_path / "a.txt")
    inside = [entry for entry in summary["weights"] if "merged" in entry["graph"]]
    assert len(inside) == 11 and all(entry["calibrated"] for entry in inside)
    plain = onnxq.rewrite(folder, tmp_path / "plain")
    assert summary["output_bytes"] < 1.1 * plain["output_bytes"]
    fitted = logits(folder / "int4")
    assert distance(fitted, logits(folder)) < distance(logits(tmp_path / "plain"), logits(folder))
    # Both branches have the calibrated weights.
    assert distance(fitted, logits(folder / "int4", first=len(TARGET))) < 0.01

    path = folder / "int4" / "decoder_model_merged.onnx"
    onnx.checker.check_model(path)
    session, model = onnxq.session(path), open_loop(open_bundle(folder / "int4"))
    pasts = [port.name for port in session.get_inputs() if port.name.startswith("past")]
    feeds = model.encode([IDS]) | dict.fromkeys(pasts, np.zeros((1, 4, 0, 16), np.float32))
    feeds |= {"input_ids": [TARGET[:2]], "use_cache_branch": [False]}
    first, *presents = session.run(None, feeds)
    feeds |= dict(zip(pasts, presents, strict=True))
    second = session.run(None, feeds | {"input_ids": [TARGET[2:3]], "use_cache_branch": [True]})[0]
    assert distance(np.hstack([first, second]), fitted[:, :3]) < 1e-5


@pytest.mark.filterwarnings("ignore:.*(stayed uncalibrated|calibration data)")
@pytest.mark.filterwarnings("error:.*cannot be calibrated")
def test_a_merged_decoder_is_calibrated_as_a_file_too(tmp_path):
    path = merge(exported("t5", tmp_path / "merged")[0]) / "decoder_model_merged.onnx"
    random = np.random.default_rng(0)
    arrays = {
        "input_ids": random.integers(2, 300, (8, 32)),
        "encoder_hidden_states": random.normal(size=(8, 32, 64)).astype(np.float32),
        "encoder_attention_mask": np.ones((8, 32), np.int64),
    }
    np.savez(tmp_path / "a.npz", **arrays)
    summary = onnxq.rewrite(path, tmp_path / "a.onnx", calibration=tmp_path / "a.npz")
    assert all(entry["calibrated"] for entry in summary["weights"])
    assert summary["output_bytes"] == sum(p.stat().st_size for p in tmp_path.glob("a.onnx*"))
    names = [
        [port.name for port in onnxq.session(p).get_inputs()] for p in (path, summary["output"])
    ]
    assert names[0] == names[1]


def test_a_selector_needs_to_match_in_one_graph_only(tmp_path):
    folder, _ = exported("t5")
    summary = onnxq.rewrite(folder, tmp_path, exclude="node:/encoder/*,lm_head")
    assert {entry["graph"] for entry in summary["weights"]} == {"decoder_model.onnx"}
    with pytest.raises(InputError, match="matches nothing"):
        onnxq.rewrite(folder, tmp_path, exclude="mlp_down@5")


def test_no_other_model_is_harmed(tmp_path):
    folder, _ = exported("t5", tmp_path / "float")
    with pytest.raises(InputError, match="would overwrite the input"):
        onnxq.rewrite(folder, folder)
    onnxq.rewrite(folder, out := tmp_path / "out")
    before = logits(out)
    for path in list(out.glob("*.onnx")):
        path.rename(path.with_stem(f"{path.stem}_old"))
    with pytest.warns(onnxq.OnnxqWarning, match="shared.onnx.2.data holds the new weights"):
        onnxq.rewrite(folder, out, bits=8)
    assert distance(logits(out), logits(folder)) < distance(before, logits(folder))
    for path in list(out.glob("*_model.onnx")):
        path.unlink()
    assert np.array_equal(logits(out), before)

    (out / "decoder_model_merged.onnx").write_text("someone's")
    with pytest.raises(InputError, match="belongs to another model"):
        onnxq.rewrite(folder, out)


def test_what_does_not_apply_is_refused(tmp_path):
    folder, _ = exported("t5", tmp_path / "t5")
    (folder / "config.json").write_text('{"max_position_embeddings": 64}')
    for call, message in [
        (lambda: onnxq.rewrite(folder, tmp_path / "a.onnx"), "must be a folder"),
        (lambda: onnxq.generate(folder, PROMPT * 20), "the model takes 64"),
        (lambda: onnxq.generate(folder, audio="a.wav"), "reads text"),
        (lambda: onnxq.generate(folder), "either a prompt or"),
        (lambda: answer(folder, language="de"), "goes with --audio"),
        (lambda: onnxq.Chat(folder), "use generate"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
    assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("nllb-moe", {"num_experts": 2, "encoder_sparse_step": 1}, "interface for experts"),
        ("led", {"attention_window": 4}, "by the input's length"),
        ("bigbird_pegasus", {}, "'original_full'"),
    ],
)
def test_the_rest_is_refused_before_the_trace(family, settings, message, tmp_path, monkeypatch):
    monkeypatch.delattr(pipeline, "export_graph")
    with pytest.raises(InputError, match=f"'{family}'.*{message}"):
        onnxq.export(tiny(family, **settings), tmp_path)

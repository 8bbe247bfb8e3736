import json

import numpy as np
import onnx
import pytest

import onnxq
from onnxq import InputError
from onnxq.cli import main
from onnxq.timing.rounds import take_turns
from tests.decoding.decoders import save_encoder_decoder

LANGUAGE = """
<ir_version: 9, opset_import: ["" : 19]>
language (int64[batch, length] input_ids) => (float[batch, length, 3] logits)
<float[3, 3] table = {1, 2, 3, 4, 5, 6, 7, 8, 9}> { logits = Gather(table, input_ids) }
"""
PAIRS = """
<ir_version: 9, opset_import: ["" : 19]>
pairs (float[batch, width] x) => (float[2] y) <int64[1] two = {2}> { y = Reshape(x, two) }
"""


def test_turns_alternate_and_give_medians():
    clock = iter([1, 20, 9, 40, 2, 30])

    def contender():
        return {"seconds": next(clock), "other": None}

    assert take_turns([contender, contender], 3) == [
        {"seconds": 2, "other": None},
        {"seconds": 30, "other": None},
    ]


def test_language_models_get_token_speeds_and_others_latency(tmp_path, capsys):
    for name, text in (("language", LANGUAGE), ("pairs", PAIRS)):
        onnx.save(onnx.parser.parse_model(text), tmp_path / f"{name}.onnx")
    paths = sorted(map(str, tmp_path.iterdir()))
    with pytest.raises(SystemExit) as stop:
        main(["bench", *paths, "--rounds", "1", "--prompt-tokens", "2", "--threads", "1", "--json"])
    assert stop.value.code == 0
    language, pairs = json.loads(capsys.readouterr().out)["models"]
    assert [language["model"], pairs["model"]] == paths
    assert language["latency_ms"] is pairs["decode_tokens_per_second"] is None
    assert language["prefill_tokens_per_second"] > 0 < language["decode_tokens_per_second"]
    assert pairs["latency_ms"] > 0 < pairs["load_seconds"]


def test_a_model_that_cannot_run_on_made_up_inputs_takes_given_ones():
    model = onnx.parser.parse_model(PAIRS)
    with pytest.raises(InputError, match=r"did not run.*Try --inputs"):
        onnxq.bench(model, rounds=1, threads=1)
    result = onnxq.bench([model], rounds=1, threads=1, inputs={"x": np.ones((1, 2))})
    assert result["models"][0]["latency_ms"] > 0


def test_a_folder_is_an_encoder_decoder_or_else_its_rewritten_model(tmp_path):
    for name in ("pair", "both"):
        (tmp_path / name).mkdir()
    save_encoder_decoder(tmp_path / "pair")
    for name in ("model.onnx", "model.int4.onnx"):
        onnx.save(onnx.parser.parse_model(LANGUAGE), tmp_path / "both" / name)
    pair, both = onnxq.bench(tmp_path / "pair", tmp_path / "both", rounds=1, threads=1)["models"]
    assert pair["latency_ms"] > 0 < pair["decode_tokens_per_second"]
    assert both["model"] == str(tmp_path / "both" / "model.int4.onnx")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "no such file"),
        ({"rounds": 0}, "rounds must be"),
        ({"provider": "tpu"}, "provider must"),
    ],
)
def test_bad_input_is_named(options, cause):
    with pytest.raises(InputError, match=cause):
        onnxq.bench("absent.onnx", **options)

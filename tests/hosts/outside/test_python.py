"""optimum, fastembed and lm-evaluation-harness, in an environment that has transformers 4."""

import json
from pathlib import Path

import numpy as np
import pytest
from scipy.special import log_softmax, softmax

import onnxq
from onnxq.model.interface import IDS, Interface
from tests.encoder_decoders.models import RATE, chirp, save_sound
from tests.hub_models import TEXT, tiny_tokenizer

TEXTS = ["A small model reads a short text", "Its weights", TEXT]
TASK = """
task: local
dataset_path: json
dataset_kwargs: {data_files: {test: texts.jsonl}}
test_split: test
output_type: loglikelihood_rolling
doc_to_text: ""
doc_to_target: text
metric_list: [{metric: bits_per_byte}]
"""


def logits(model, ids):
    session = onnxq.session(model)
    return session.run(["logits"], Interface(session).feeds({IDS: np.int64([ids])}))[0][0]


def test_optimum_gives_what_onnxq_does(recipe):
    optimum = recipe("optimum")
    optimum.prepare()
    save_sound(Path("clip.wav"), chirp(0.7))
    (written, labels, heard), has_kernels = optimum.python(
        f"""{optimum.code}
import soundfile
greedy = dict(max_new_tokens=8, do_sample=False)
clip = dict(raw=soundfile.read("clip.wav", dtype="float32")[0], sampling_rate={RATE})
result = [
    write({TEXTS[0]!r}, return_tensors=True, **greedy)[0]["generated_token_ids"][-8:],
    classify({TEXTS!r}, top_k=None, batch_size=3),
    transcribe(clip, generate_kwargs=dict(language="en", num_beams=1, **greedy))["text"],
]"""
    )
    assert has_kernels == [True] * 5

    options = {"max_new_tokens": 8, "cache": "model"}
    assert written == onnxq.generate("smol-int4", TEXTS[0], chat=False, **options)["token_ids"]
    for text, scores in zip(TEXTS, labels, strict=True):
        expected = softmax(logits("sst2-int4/model.int4.onnx", tiny_tokenizer().encode(text)))
        in_order = sorted(scores, key=lambda score: score["label"])
        np.testing.assert_allclose([score["score"] for score in in_order], expected, atol=0.01)
    transcript = onnxq.generate("whisper-int4", audio="clip.wav", language="en", **options)
    assert heard.strip() == transcript["text"].strip() != ""


def test_fastembed_gives_the_same_vectors(recipe):
    onnxq.rewrite("minilm/model.onnx")
    fastembed, embedder = recipe("fastembed"), onnxq.Embedder("minilm")
    code = fastembed.code.replace("(256)", f"({embedder.max_seq_length})")
    assert len(tiny_tokenizer().encode(TEXT)) > embedder.max_seq_length
    (vectors, stock), has_kernels = fastembed.python(
        f"""{code}
plain = TextEmbedding("minilm-int4", specific_model_path="minilm")
result = [
    [vector.tolist() for vector in vectors]
    for vectors in (model.embed({TEXTS!r}), plain.embed({TEXTS[:2]!r}))
]"""
    )
    assert has_kernels == [True, False]
    expected = embedder.encode(TEXTS)
    np.testing.assert_allclose(vectors, expected, atol=1e-3)
    np.testing.assert_allclose(stock, expected[:2], atol=0.02)


def bits_per_byte(model):
    total = 0.0
    for text in TEXTS:
        ids = tiny_tokenizer().encode(text)
        scores = log_softmax(logits(model, [0, *ids[:-1]]), axis=-1)
        total -= scores[np.arange(len(ids)), ids].sum()
    return total / np.log(2) / len("".join(TEXTS))


def test_lm_eval_scores_float_and_rewritten_with_each_backend(recipe):
    harness = recipe("lm-evaluation-harness")
    harness.prepare()
    Path("task.yaml").write_text(TASK)
    Path("texts.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    shown = harness.commands("lm_eval")
    (_, first_backend, *on_float), (_, second_backend, *on_rewritten) = shown
    swapped = [["--model", second_backend, *on_float], ["--model", first_backend, *on_rewritten]]
    runs = [*shown, *swapped]

    # In one process, since the harness takes long to import.
    _, has_kernels = harness.python(
        f"""import sys
from lm_eval.__main__ import cli_evaluate
for number, arguments in enumerate({runs!r}):
    sys.argv = ["lm_eval", *arguments, "--output_path", f"scores/{{number}}"]
    result = cli_evaluate()"""
    )
    assert has_kernels == [False, False]  # genai's sessions are not seen from here
    reports = [json.loads(path.read_text()) for path in sorted(Path("scores").rglob("*.json"))]
    scores = [report["results"]["local"]["bits_per_byte,none"] for report in reports]
    before, after = map(bits_per_byte, ["smol/model.onnx", "smol/genai/model.int4.onnx"])
    assert scores == pytest.approx([before, after] * 2, abs=abs(before - after) / 3)

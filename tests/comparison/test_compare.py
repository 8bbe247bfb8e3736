import json
import tracemalloc

import numpy as np
import onnx
import pytest
from scipy.special import log_softmax
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

import onnxq
from models.export import byte_tokenizer
from onnxq.cli import main
from tests.graphs import bigram, parsed, square_product
from tests.samples import prose

TABLE = np.random.default_rng(0).standard_normal((256, 256))
NOISY = TABLE + np.random.default_rng(1).standard_normal((256, 256)) / 4


@pytest.fixture
def tokenizer(tmp_path):
    byte_tokenizer().save(str(tmp_path / "tokenizer.json"))
    return tmp_path / "tokenizer.json"


def run(capsys, *arguments):
    with pytest.raises(SystemExit) as exit:
        main(["compare", *map(str, arguments)])
    return exit.value.code, *capsys.readouterr()


@pytest.mark.parametrize("shape", [{}, {"length": 40}, {"length": 40, "batch": 2}])
def test_the_figures_are_the_textbooks_and_ignore_padding(tmp_path, tokenizer, shape):
    text = prose(3)[:100]
    (tmp_path / "a.txt").write_text(text)
    models = bigram(TABLE, **shape), bigram(NOISY, **shape)
    result = onnxq.compare(*models, text=tmp_path / "a.txt", tokenizer=tokenizer, window_length=40)

    ids = np.array(byte_tokenizer().encode(text).ids)
    a, b = TABLE[ids], NOISY[ids]
    p, q = log_softmax(a, axis=1), log_softmax(b, axis=1)
    at = np.array([index for index in range(99) if index % 40 != 39])
    expected = {
        "predictions": 100,
        "kl": (np.exp(p) * (p - q)).sum(axis=1).mean(),
        "top1_agreement": (a.argmax(axis=1) == b.argmax(axis=1)).mean(),
        "reference_perplexity": np.exp(-p[at, ids[at + 1]].mean()),
        "perplexity": np.exp(-q[at, ids[at + 1]].mean()),
        "cosine": np.vdot(a, b) / np.linalg.norm(a) / np.linalg.norm(b),
        "relative_error": np.linalg.norm(a - b) / np.linalg.norm(a),
        "max_error": np.abs(a - b).max(),
    }
    assert {key: result[key] for key in expected} == pytest.approx(expected, rel=1e-4)


def test_a_model_equals_itself_even_with_impossible_tokens():
    table = np.where(np.arange(256) < 3, -np.inf, TABLE)
    with pytest.warns(onnxq.OnnxqWarning, match="agree to the last bit"):
        result = onnxq.compare(bigram(table), bigram(table), max_kl=0, min_cosine=1)
    assert (result["kl"], result["cosine"], result["passed"]) == (0, 1, True)


@pytest.mark.parametrize(
    ("table", "limit", "code"),
    [
        (NOISY, ["--max-kl", 0.1], 0),
        (NOISY, ["--max-kl", 0.01], 1),
        (NOISY, ["--min-cosine", 0.9], 0),
        (NOISY, ["--min-cosine", 0.99], 1),
        *((NOISY * np.nan, limit, 1) for limit in (["--max-kl", 1e9], ["--min-cosine", -1], [])),
    ],
)
def test_limits_set_the_exit_code_and_nan_fails(tmp_path, capsys, table, limit, code):
    onnx.save(bigram(TABLE), tmp_path / "a.onnx")
    onnx.save(bigram(table), tmp_path / "b.onnx")
    status, out, err = run(capsys, tmp_path / "a.onnx", tmp_path / "b.onnx", "--json", *limit)
    assert (status, json.loads(out)["passed"], "failed:" in err) == (code, not code, bool(code))
    assert run(capsys, tmp_path / "a.onnx", tmp_path / "b.onnx", *limit)[0] == code


def test_the_worst_output_is_the_headline():
    text = """(float[n, 4] x) => (float[n, 4] big, float[n, 4] small) {
        big = Mul(x, a) small = Mul(x, b) }"""
    first, second = (parsed(text, a=np.float32(1e6), b=np.float32(sign)) for sign in (1, -1))
    result = onnxq.compare(first, second, inputs={"x": np.ones((3, 4))})
    assert (result["cosine"], result["outputs"]["big"]["cosine"], result["kl"]) == (-1, 1, None)


def test_a_model_that_looks_ahead_has_no_perplexity(texts, tokenizer):
    model = parsed(
        """(int64[b, t] input_ids) => (float[b, t, 256] logits) {
            rows = Gather(table, input_ids) logits = CumSum<reverse=1>(rows, axis) }""",
        table=(256, 256),
        axis=1,
    )
    result = onnxq.compare(model, model, text=texts[1], tokenizer=tokenizer)
    assert (result["kl"], result["perplexity"]) == (0, None)


def test_windows_shrink_to_the_models_positions(texts, tokenizer):
    model = parsed(
        """(int64[b, t] input_ids, int64[b, t] position_ids) => (float[b, t, 256] logits) {
            a = Gather(table, input_ids) b = Gather(places, position_ids) logits = Add(a, b) }""",
        table=(256, 256),
        places=(128, 256),
    )
    result = onnxq.compare(model, model, text=texts[1], tokenizer=tokenizer, windows=2)
    assert result["predictions"] == 256


def test_memory_does_not_grow_with_the_text(tmp_path, tokenizer):
    (tmp_path / "a.txt").write_text(prose(700))
    models, peaks = (bigram(TABLE), bigram(NOISY)), []
    for windows in (2, 0):
        tracemalloc.start()
        result = onnxq.compare(
            *models, text=tmp_path / "a.txt", tokenizer=tokenizer, windows=windows
        )
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert result["samples"] > 50
    assert peaks[1] < 1.5 * peaks[0]


@pytest.mark.parametrize(
    ("models", "options", "message"),
    [
        ((square_product(), square_product()), {"max_kl": 1}, "needs a model that outputs logits"),
        ((square_product(), square_product()), {"text": __file__}, "text cannot supply"),
        ((square_product(), square_product()), {"text": __file__, "inputs": {}}, "not both"),
        ((square_product(), square_product()), {"min_cosine": float("nan")}, "cannot be NaN"),
        (
            (square_product(), square_product()),
            {"inputs": {"x": [[1], [1, 2]]}},
            "'x' is not an array",
        ),
        ((square_product(), bigram(TABLE)), {}, "no data for the model's input x"),
        ((bigram(TABLE), bigram(TABLE[:, :9])), {}, "has shape"),
        ((bigram(TABLE), bigram(TABLE)), {"text": __file__}, "--tokenizer"),
    ],
)
def test_bad_requests_are_refused(models, options, message):
    with pytest.raises(onnxq.InputError, match=message):
        onnxq.compare(*models, **options)


def test_an_empty_text_and_a_foreign_tokenizer_are_refused(tmp_path, tokenizer, texts):
    (tmp_path / "empty.txt").touch()
    with pytest.raises(onnxq.InputError, match="holds no text"):
        onnxq.compare(
            bigram(TABLE), bigram(TABLE), text=tmp_path / "empty.txt", tokenizer=tokenizer
        )
    with pytest.raises(onnxq.InputError, match="this model's tokenizer"):
        onnxq.compare(bigram(TABLE[:9]), bigram(TABLE[:9]), text=texts[1], tokenizer=tokenizer)


def test_the_reference_may_be_a_checkpoint(tmp_path, texts):
    from tests.hub_models import save_tiny_model

    # With no blocks, the checkpoint is a bigram model.
    model = save_tiny_model(tmp_path, "llama", num_hidden_layers=0)
    table = model.lm_head(model.model.norm(model.model.embed_tokens.weight)).detach().numpy()
    same, other = (onnxq.compare(tmp_path, bigram(t), text=texts[1]) for t in (table, table / 2))
    assert same["kl"] < 1e-6 < 0.01 < other["kl"]
    assert same["perplexity"] == pytest.approx(same["reference_perplexity"], rel=1e-4)
    with pytest.raises(onnxq.InputError, match="need the ONNX file"):
        onnxq.compare(tmp_path, bigram(table), by_site=True)


@pytest.fixture
def folder(tmp_path):
    onnx.save(square_product(), tmp_path / "model.onnx")
    return tmp_path


@pytest.mark.parametrize("alias", ["model.onnx", ".", "link", "copy"])
def test_a_model_compared_with_itself_fails(folder, capsys, alias):
    (folder / "link").symlink_to(folder / "model.onnx")
    (folder / "copy").write_bytes((folder / "model.onnx").read_bytes())
    code, _, err = run(capsys, folder / "model.onnx", folder / alias, "--min-cosine", 0.5)
    assert code == 1 and "the same model" in err


@pytest.mark.parametrize("name", ["model.int4.onnx", "small.onnx"])
def test_the_candidate_in_a_folder_is_the_rewritten_file(folder, capsys, name):
    onnxq.rewrite(folder, folder / name)
    code, out, _ = run(capsys, folder / "model.onnx", folder, "--min-cosine", 0.99999)
    assert code == 1 and f"Compared {folder / name} with {folder / 'model.onnx'}" in out


def test_a_run_that_measured_nothing_fails():
    candidate = onnxq.rewrite(square_product()).model
    zeros = onnxq.compare(
        square_product(), candidate, inputs={"x": np.zeros((3, 64))}, min_cosine=0.9
    )
    padding = {"input_ids": [[1, 2]], "attention_mask": [[0, 0]]}
    masked = onnxq.compare(bigram(TABLE), bigram(NOISY), inputs=padding, max_kl=1)
    for result in (zeros, masked):
        assert not result["passed"] and "nothing was measured" in result["failures"][0]


def test_a_candidate_without_the_main_output_fails():
    body = "{ y = Relu(x) size = Shape(x) }"
    reference = parsed(f"(float[n, 4] x) => (float[n, 4] y, int64[2] size) {body}")
    result = onnxq.compare(reference, parsed(f"(float[n, 4] x) => (int64[2] size) {body}"))
    assert result["failures"] == ["the candidate lacks the reference's first output, 'y'"]


def test_a_tokenizers_own_error_is_bad_input(tmp_path, texts):
    Tokenizer(WordLevel({"a": 0}, unk_token="absent")).save(str(tmp_path / "t.json"))
    with pytest.raises(onnxq.InputError, match="tokenizer cannot encode"):
        onnxq.compare(bigram(TABLE), bigram(NOISY), text=texts[1], tokenizer=tmp_path / "t.json")

"""The figures that fit an embedder, a classifier or a reranker, against the textbook's."""

import json
from itertools import pairwise

import numpy as np
import onnx
import pytest
from scipy.spatial.distance import cdist
from scipy.special import log_softmax
from scipy.stats import spearmanr
from tokenizers import processors

import onnxq
from models.export import byte_tokenizer
from onnxq.cli import main
from onnxq.graph import load
from onnxq.rewriter.calibration import load_samples
from tests.graphs import parsed
from tests.samples import prose

RANDOM = np.random.default_rng(0)
TABLE = RANDOM.standard_normal((256, 64)).astype(np.float32)
NOISY = TABLE + RANDOM.standard_normal((256, 64)).astype(np.float32) / 2
LINES = prose(45).splitlines()
LISTS = [(LINES[at], LINES[at + 1 : at + 5]) for at in range(0, 45, 5)]


def ids_of(text):
    return byte_tokenizer().encode(text).ids


def embedder(table, name="last_hidden_state", shape="b, t"):
    return parsed(
        f"""(int64[{shape}] input_ids, int64[{shape}] attention_mask)
            => (float[{shape}, 64] {name}) {{ {name} = Gather(table, input_ids) }}""",
        table=table,
    )


def scorer(table, width, name="logits", shape="b, t"):
    """Sums its tokens' rows, those of a pair's second text twice."""
    return parsed(
        f"""(int64[{shape}] input_ids, int64[{shape}] attention_mask, int64[{shape}] token_type_ids)
            => (float[b, {width}] {name}) {{
            rows = Gather(table, input_ids)
            counts = Add(attention_mask, token_type_ids)
            weights = Cast<to=1>(counts)
            sums = Einsum<equation="btk,bt->bk">(rows, weights)
            {name} = MatMul(sums, head) }}""",
        table=table,
        head=np.eye(64, width, dtype=np.float32) / 8,
    )


def score(table, width, first, second=""):
    return (table[ids_of(first)].sum(0) + 2 * table[ids_of(second)].sum(0))[:width] / 8


@pytest.fixture
def folder(tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.post_processor = processors.TemplateProcessing("$A", "$A $B:1")
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "lines.txt").write_text("\n".join(LINES))
    records = (json.dumps({"query": query, "passages": passages}) for query, passages in LISTS)
    (tmp_path / "lists.jsonl").write_text("\n".join(records))
    return tmp_path


def compared(folder, models, text="lines.txt", **options):
    return onnxq.compare(*models, text=folder / text, tokenizer=folder, **options)


def picked(result, expected):
    return {key: result[key] for key in expected}


POOLINGS = {None: lambda rows: rows.mean(0), "cls": lambda rows: rows[0], "last": lambda r: r[-1]}


@pytest.mark.parametrize("shape", ["b, t", "2, 90"])
@pytest.mark.parametrize("pooling", POOLINGS)
def test_an_embedders_figures(folder, shape, pooling):
    # Each line starts and ends with a letter of its own, and the first comes twice.
    lines = [f"{chr(65 + at)}{line}{chr(122 - at)}" for at, line in enumerate(LINES[:44])]
    (folder / "lines.txt").write_text("\n \n".join([*lines, lines[0]]))
    models = embedder(TABLE, shape=shape), embedder(NOISY, shape=shape)
    result = compared(folder, models, pooling=pooling)

    a, b = (np.array([POOLINGS[pooling](t[ids_of(x)]) for x in lines]) for t in (TABLE, NOISY))
    cosines = 1 - cdist(a, b, "cosine").diagonal()
    ours, theirs = (cdist(x, x, "cosine").argsort(axis=1)[:, 1:11] for x in (a, b))
    expected = {
        "examples": 45,
        "pooled_cosine": np.mean([*cosines, cosines[0]]),
        "worst_pooled_cosine": cosines.min(),
        "neighbours": 10,
        "neighbour_overlap": np.mean([np.isin(x, y) for x, y in zip(ours, theirs, strict=True)]),
    }
    assert picked(result, expected) == pytest.approx(expected, rel=1e-5)
    assert (result["task"], result["pooling"]) == ("embedder", pooling or "mean")


def test_pooling_follows_a_sentence_transformers_config(folder):
    kinds = {"": "Transformer", "1_Pooling": "Pooling"}
    steps = [{"path": p, "type": f"sentence_transformers.models.{k}"} for p, k in kinds.items()]
    (folder / "modules.json").write_text(json.dumps(steps))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true}')
    onnx.save(embedder(TABLE), folder / "model.onnx")
    assert compared(folder, (folder / "model.onnx", embedder(NOISY)))["pooling"] == "cls"


@pytest.mark.parametrize("shape", ["b, t", "2, 90"])
def test_a_classifiers_figures(folder, shape):
    result = compared(folder, [scorer(table, 5, shape=shape) for table in (TABLE, NOISY)])
    a, b = (log_softmax([score(t, 5, line) for line in LINES], axis=1) for t in (TABLE, NOISY))
    expected = {
        "examples": 45,
        "kl": (np.exp(a) * (a - b)).sum(axis=1).mean(),
        "top1_agreement": np.mean(a.argmax(axis=1) == b.argmax(axis=1)),
        "rank_correlation": np.mean([spearmanr(x, y)[0] for x, y in zip(a.T, b.T, strict=True)]),
    }
    assert result["task"] == "classifier"
    assert picked(result, expected) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("shape", ["b, t", "5, 150"])
def test_a_reranker_is_judged_within_each_query(folder, shape):
    models = [scorer(table, 1, shape=shape) for table in (TABLE, NOISY)]
    result = compared(folder, models, "lists.jsonl")
    a, b = (
        np.array([[score(t, 1, query, passage)[0] for passage in rest] for query, rest in LISTS])
        for t in (TABLE, NOISY)
    )
    expected = {
        "examples": 36,
        "queries": 9,
        "top1_agreement": np.mean(a.argmax(axis=1) == b.argmax(axis=1)),
        "rank_correlation": np.mean([spearmanr(x, y)[0] for x, y in zip(a, b, strict=True)]),
    }
    assert result["task"] == "reranker" and 0 < expected["rank_correlation"] < 1
    assert picked(result, expected) == pytest.approx(expected)


def test_pairs_that_share_no_query_are_ranked_together(folder):
    pairs = list(pairwise(LINES))
    (folder / "pairs.txt").write_text("".join(f"7\t{a}\t{b}\n" for a, b in pairs))
    tables = [t - t[ids_of("".join(LINES))].mean(0) for t in (TABLE, NOISY)]  # both signs occur
    result = compared(folder, [scorer(table, 1) for table in tables], "pairs.txt")
    a, b = (np.array([score(t, 1, *pair)[0] for pair in pairs]) for t in tables)
    assert result["queries"] is None
    assert result["rank_correlation"] == pytest.approx(spearmanr(a, b)[0])
    assert result["top1_agreement"] == np.mean((a > 0) == (b > 0))


def test_a_reranker_makes_queries_of_plain_text_and_says_so(folder):
    with pytest.warns(onnxq.OnnxqWarning, match="without a query"):
        result = compared(folder, (scorer(TABLE, 1), scorer(NOISY, 1)))
    assert (result["queries"], result["examples"]) == (5, 40)


def test_a_reranker_is_calibrated_on_pairs(folder):
    samples = load_samples(load(scorer(TABLE, 1)), folder / "lists.jsonl", tokenizer=folder)
    seconds = [sample["input_ids"][sample["token_type_ids"] == 1].tolist() for sample in samples]
    assert sorted(seconds) == sorted(ids_of(text) for _, passages in LISTS for text in passages)


GATES = [
    (embedder, "--min-pooled-cosine", "pooled_cosine"),
    (embedder, "--min-neighbour-overlap", "neighbour_overlap"),
    (lambda table: scorer(table, 5), "--min-agreement", "top1_agreement"),
    (lambda table: scorer(table, 5), "--min-rank-correlation", "rank_correlation"),
    (lambda table: scorer(table, 1), "--min-agreement", "top1_agreement"),
    (lambda table: scorer(table, 1), "--min-rank-correlation", "rank_correlation"),
]


@pytest.mark.parametrize(("build", "flag", "key"), GATES)
def test_each_figure_is_a_gate_that_nan_fails(folder, capsys, build, flag, key):
    for name, table in (("a", TABLE), ("b", NOISY), ("nan", TABLE * np.nan)):
        onnx.save(build(table), folder / f"{name}.onnx")

    def run(name, limit):
        paths = [folder / "a.onnx", folder / f"{name}.onnx", "--text", folder / "lists.jsonl"]
        with pytest.raises(SystemExit) as stop:
            main(["compare", *map(str, paths), flag, str(limit), "--json"])
        return stop.value.code, json.loads(capsys.readouterr().out)

    code, result = run("b", -1)
    assert (code, run("b", result[key])[0], run("b", result[key] + 0.001)[0]) == (0, 0, 1)
    code, result = run("nan", 0.001)
    assert (code, len(result["failures"])) == (1, 2)


def test_too_few_examples_fail_a_gate(folder):
    (folder / "few.txt").write_text("\n".join(LINES[:4] * 9))
    models = embedder(TABLE), embedder(TABLE * 2)
    result = compared(folder, models, "few.txt", min_neighbour_overlap=0.1)
    assert "5 or more different examples" in result["failures"][0]


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (embedder(TABLE), {"min_rank_correlation": 0.9}, "needs a classifier or a reranker"),
        (embedder(TABLE), {"min_neighbour_overlap": 90}, "at most 1"),
        (embedder(TABLE), {"task": "classifier"}, "needs an output with a row of scores"),
        (embedder(TABLE, "y"), {"min_pooled_cosine": 0.9}, "add --task embedder"),
        (scorer(TABLE, 5), {"pooling": "cls"}, "a vector for each token"),
        (scorer(TABLE, 5), {"task": "ranker"}, "must be one of"),
    ],
)
def test_a_figure_that_does_not_fit_is_refused(folder, model, options, message):
    with pytest.raises(onnxq.InputError, match=message):
        compared(folder, (model, model), **options)


@pytest.mark.parametrize(
    ("model", "wanted", "task"),
    [
        (scorer(TABLE, 64, "sentence_embedding"), "auto", "embedder"),
        (scorer(TABLE, 3, "probabilities"), "auto", "classifier"),
        (scorer(TABLE, 3, "y"), "auto", None),
        (scorer(TABLE, 3, "y"), "classifier", "classifier"),
        (scorer(TABLE, 2), "reranker", "reranker"),
        (embedder(TABLE, "logits"), "auto", None),
        (embedder(TABLE, "y"), "embedder", "embedder"),
        (embedder(TABLE), "other", None),
    ],
)
def test_the_task_goes_by_the_outputs(folder, model, wanted, task):
    assert compared(folder, (model, model), "lists.jsonl", task=wanted)["task"] == task


def test_the_report_leads_with_what_the_user_decides_by(folder, capsys):
    model = parsed(
        """(int64[b, t] input_ids) => (float[b, t, 64] last_hidden_state) {
            rows = Gather(table, input_ids) last_hidden_state = MatMul(rows, weight) }""",
        table=TABLE,
        weight=(64, 64),
    )
    onnx.save(model, folder / "model.onnx")
    onnxq.rewrite(folder / "model.onnx")
    paths = [folder / "model.onnx", folder, "--text", folder / "lines.txt", "--windows", 41]
    with pytest.raises(SystemExit):
        main(["compare", *map(str, paths), "--html", str(folder / "report.html")])
    printed = capsys.readouterr().out
    assert "on 41 texts, as an embedder" in printed and "--windows 0 reads them all" in printed
    for report in (printed, (folder / "report.html").read_text()):
        places = [report.index(word) for word in ("Pooled cosine", "Same neighbours", "error")]
        assert places == sorted(places)


def test_a_limit_does_not_change_what_is_measured(folder):
    models = embedder(TABLE), embedder(NOISY)
    unlimited = compared(folder, models)
    assert compared(folder, models, task="other")["cosine"] != unlimited["cosine"]
    assert compared(folder, models, min_cosine=0.5) == unlimited

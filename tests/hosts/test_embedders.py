"""`Embedder` and `sentence_transformer`, against sentence-transformers itself."""

import json
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

import onnxq
from onnxq import Embedder
from tests.graphs import parsed
from tests.samples import prose

TEXTS = ["Short.", "", "  Größe, 行 and SPACES \n", prose(40), *prose(5, seed=1).splitlines()]
HOSTS = ["Embedder", "sentence_transformer"]


def assert_same(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, np.float32)
    np.testing.assert_allclose(actual, expected, atol=2e-5, equal_nan=False)


@pytest.mark.parametrize("host", HOSTS)
def test_an_export_gives_the_librarys_vectors(library, exported, host):
    theirs, ours = library.SentenceTransformer(str(exported[0])), getattr(onnxq, host)(exported[1])
    for method, texts, options in [
        ("encode", TEXTS, {"batch_size": 4}),
        ("encode", TEXTS[0], {}),
        ("encode", np.array(TEXTS), {"prompt_name": "query"}),
        ("encode", TEXTS, {"prompt": "Mine: ", "truncate_dim": 8, "normalize_embeddings": True}),
        ("encode_query", TEXTS, {}),
        ("encode_document", TEXTS, {}),
    ]:
        assert_same(*(getattr(model, method)(texts, **options) for model in (ours, theirs)))
    ours.max_seq_length = theirs.max_seq_length = 9
    assert_same(ours.encode(TEXTS), theirs.encode(TEXTS))


def edit(path, **settings):
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


@pytest.mark.parametrize("variant", ["layers", "prompt left out", "older files", "cut on the left"])
def test_each_module_and_setting_is_followed(library, exported, bare_graph, tmp_path, variant):
    import torch
    from sentence_transformers.sentence_transformer import modules

    from tests.hub_models import randomize

    modes = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
    steps = [modules.Pooling(64, modes, include_prompt=variant != "prompt left out")]
    if variant == "layers":
        steps += [
            randomize(modules.Dense(64 * 6, 32, use_residual=True)),
            modules.Dropout(0.5),
            randomize(modules.LayerNorm(32)),
            randomize(modules.Dense(32, 16, bias=False, activation_function=torch.nn.GELU())),
            modules.Normalize(),
        ]
    model = library.SentenceTransformer(
        modules=[modules.Transformer(str(exported[0])), *steps],
        prompts={"topic": "About this: "},
        default_prompt_name="topic",
        truncate_dim=12 if variant == "layers" else None,
    )
    model.save(str(tmp_path), create_model_card=False)
    if variant == "older files":
        older = {"max_seq_length": 24, "do_lower_case": True}
        (tmp_path / "sentence_bert_config.json").write_text(json.dumps(older))
    if variant == "cut on the left":
        edit(tmp_path / "tokenizer_config.json", truncation_side="left")
    expected = library.SentenceTransformer(str(tmp_path)).encode(TEXTS[2:])
    (tmp_path / "model.safetensors").unlink()
    onnx.save(bare_graph, tmp_path / "model.onnx")
    for host in HOSTS:
        assert_same(getattr(onnxq, host)(tmp_path).encode(TEXTS[2:], batch_size=3), expected)


@pytest.mark.filterwarnings("ignore::onnxq.OnnxqWarning")
def test_a_rewritten_model_runs_on_our_kernels_and_in_an_evaluator(exported, tmp_path):
    from sentence_transformers.sentence_transformer.evaluation import EmbeddingSimilarityEvaluator

    folder = shutil.copytree(exported[1], tmp_path / "model")
    onnxq.rewrite(folder / "model.onnx", bits=4)
    exact, model = Embedder(folder / "model.onnx").encode(TEXTS), onnxq.sentence_transformer(folder)
    rounded = Embedder(folder).encode(TEXTS)
    assert 0.9 < (exact * rounded).sum(axis=1).min() < 0.9999
    np.testing.assert_allclose(model.encode(TEXTS), rounded, atol=0.01)
    scores = (rounded[:-1] * rounded[1:]).sum(axis=1)
    result = EmbeddingSimilarityEvaluator(TEXTS[:-1], TEXTS[1:], scores.tolist())(model)
    assert result["pearson_cosine"] > 0.99
    with pytest.raises(onnxq.InputError, match="cannot be saved"):
        model.save(str(tmp_path / "saved"))


def test_embedder_loads_no_torch(exported):
    program = (
        "import sys; from onnxq import Embedder; "
        "print(Embedder(sys.argv[1]).encode(['a']).shape, 'torch' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", program, exported[1]], text=True)
    assert printed.strip() == "(1, 64) False"


TABLE = np.random.default_rng(0).standard_normal((256, 8), np.float32)


def summing_model(folder, shape):
    """It takes no mask, and each state is the sum of all of the text's rows."""
    from models.export import byte_tokenizer

    model = parsed(
        f"""(int64[{shape}] input_ids) => (float[{shape}, 8] last_hidden_state) {{
            rows = Gather(table, input_ids) total = ReduceSum(rows, axes)
            last_hidden_state = Add(rows, total) }}""",
        table=TABLE * (np.arange(256) > 0)[:, None].astype(np.float32) if "2" in shape else TABLE,
        axes=[1],
    )
    onnx.save(model, folder / "model.onnx")
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    with pytest.warns(onnxq.OnnxqWarning, match="pooling is taken to be mean"):
        return Embedder(folder), byte_tokenizer()


@pytest.mark.parametrize("shape", ["b, t", "2, 12"])
def test_a_graph_without_a_mask_or_of_fixed_shape(tmp_path, shape):
    embedder, tokenizer = summing_model(tmp_path, shape)
    texts = [f"text {number}" * (1 + number % 2) for number in range(200)]  # several sorted groups
    rows = [TABLE[tokenizer.encode(text).ids[: embedder.max_seq_length]] for text in texts]
    expected = np.array([each.mean(axis=0) + each.sum(axis=0) for each in rows])
    assert_same(embedder.encode(iter(texts), batch_size=3), expected)
    assert embedder.encode([]).shape == (0, 8)


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        (["a", None], {}, "text 2 is a NoneType"),
        (["a"], {"prompt_name": "querry"}, "Did you mean 'query'"),
        (["a"], {"batch_size": 0}, "at least 1"),
        (["\ud800"], {}, "cannot encode"),
    ],
)
def test_bad_input_is_named(tmp_path, texts, options, message):
    with pytest.raises(onnxq.InputError, match=message):
        summing_model(tmp_path, "b, t")[0].encode(texts, **options)

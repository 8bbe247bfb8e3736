"""Encoder-decoders' folders, made of graphs so small that NumPy can follow them."""

import json

import numpy as np
import onnx
import pytest
import soundfile
from onnx import helper
from scipy.special import log_softmax

import onnxq
from models.export import byte_tokenizer
from onnxq.cli import main
from onnxq.comparison.error_rates import TextTotals
from onnxq.graph import load
from onnxq.rewriter.calibration import load_samples
from tests.graphs import parsed
from tests.samples import prose

RANDOM = np.random.default_rng(0)
TABLE, HEAD, NOISE = (
    RANDOM.standard_normal(shape, np.float32) for shape in [(256, 64), (64, 256), (64, 256)]
)
HEAD[:, ~np.isin(range(256), byte_tokenizer().encode("abcdefgh ").ids)] = 0  # it writes words
HEAD /= 2
MIX = RANDOM.standard_normal((64, 64), np.float32) / 8
NOISY = HEAD + NOISE * (HEAD != 0) / 4
LINES, POSITIONS = prose(6).splitlines(), 12

SOURCES = {
    "text": "(int64[b, s] input_ids, int64[b, s] attention_mask) => {} "
    "{{ last_hidden_state = Gather(table, input_ids) }}",
    "audio": "(float[b, 64, s] input_features) => {} "
    "{{ last_hidden_state = Transpose<perm=[0, 2, 1]>(input_features) }}",
}
OWN, CROSS = "past_key_values.0.decoder.key", "past_key_values.0.encoder.key"
# Each token's logits come from the sum of the text so far, and the mean of the encoder's output.
FIRST = """(int64[b, t] input_ids, float[b, s, 64] encoder_hidden_states)
    => (float[b, t, 256] logits, float[b, t, 64] own, float[b, s, 64] cross) {
    own = Gather(table, input_ids) cross = Identity(encoder_hidden_states)
    axis = Squeeze(axes) sums = CumSum(own, axis) context = ReduceMean(cross, axes)
    both = Add(sums, context) mixed = MatMul(both, mix)
    state = Sin(mixed) logits = MatMul(state, head) }"""
LATER = """(int64[b, 1] input_ids, float[b, p, 64] own_past, float[b, s, 64] cross_past)
    => (float[b, 1, 256] logits, float[b, q, 64] own) {
    new = Gather(table, input_ids) own = Concat<axis=1>(own_past, new)
    sums = ReduceSum(own, axes) context = ReduceMean(cross_past, axes)
    both = Add(sums, context) mixed = MatMul(both, mix)
    state = Sin(mixed) logits = MatMul(state, head) }"""
NAMES = {"own_past": OWN, "cross_past": CROSS}
NAMES |= {"own": "present.0.decoder.key", "cross": "present.0.encoder.key"}


def decoder(text, head):
    model = parsed(text, table=TABLE, head=head, mix=MIX, axes=[1])
    for value in (*model.graph.input, *model.graph.output):
        value.name = NAMES.get(value.name, value.name)
    for names in (names for node in model.graph.node for names in (node.input, node.output)):
        names[:] = [NAMES.get(name, name) for name in names]
    return model


def merged(first, later):
    """As optimum joins them, with the weights outside the If."""
    later.graph.node.append(helper.make_node("Identity", [CROSS], [NAMES["cross"]]))
    outputs = list(first.graph.output)
    then, other = (helper.make_graph(m.graph.node, "branch", [], outputs) for m in (later, first))
    names = [output.name for output in outputs]
    switch = helper.make_node(
        "If", ["use_cache_branch"], names, then_branch=then, else_branch=other
    )
    flag = helper.make_tensor_value_info("use_cache_branch", onnx.TensorProto.BOOL, [1])
    inputs = [*first.graph.input, *later.graph.input[1:], flag]
    graph = helper.make_graph([switch], "merged", inputs, outputs, first.graph.initializer)
    return helper.make_model(graph, ir_version=10, opset_imports=first.opset_import)


def save(folder, head=HEAD, *, later=None, reads="text", merge=False):
    folder.mkdir()
    encoder = SOURCES[reads].format("(float[b, s, 64] last_hidden_state)")
    graphs = {"encoder_model": parsed(encoder, **({"table": TABLE} if reads == "text" else {}))}
    steps = decoder(FIRST, head), decoder(LATER, head if later is None else later)
    if merge:
        graphs["decoder_model_merged"] = merged(*steps)
    else:
        graphs |= {"decoder_model": steps[0], "decoder_with_past_model": steps[1]}
    for name, graph in graphs.items():
        onnx.save(graph, folder / f"{name}.onnx")
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    config = {"decoder_start_token_id": 0, "eos_token_id": 1, "max_target_positions": POSITIONS}
    features = {"feature_extractor_type": "WhisperFeatureExtractor", "feature_size": 64}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps(features | {"chunk_length": 1}))
    return folder


@pytest.fixture
def text(tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(LINES))
    return tmp_path / "a.txt"


def logits_of(head, line, tokens):
    both = TABLE[tokens].cumsum(0) + TABLE[byte_tokenizer().encode(line).ids].mean(0)
    return np.sin(both @ MIX) @ head


def greedy(head, line):
    tokens = [0]
    while len(tokens) < POSITIONS:
        tokens.append(int(logits_of(head, line, tokens)[-1].argmax()))
    return tokens


@pytest.mark.parametrize("merge", [False, True])
def test_the_candidate_is_scored_on_the_references_answers(tmp_path, text, merge):
    folders = save(tmp_path / "a", merge=merge), save(tmp_path / "b", NOISY, merge=merge)
    result = onnxq.compare(*folders, text=text)

    p, q = (
        log_softmax(np.vstack([logits_of(head, x, greedy(HEAD, x)[:-1]) for x in LINES]), axis=1)
        for head in (HEAD, NOISY)
    )
    texts = TextTotals()
    for line in LINES:
        texts.add(*(byte_tokenizer().decode(greedy(head, line)[1:]) for head in (HEAD, NOISY)))
    assert result["kl"] == pytest.approx((np.exp(p) * (p - q)).sum(axis=1).mean(), rel=1e-3)
    assert result["top1_agreement"] == np.mean(p.argmax(axis=1) == q.argmax(axis=1)) < 1
    assert texts.figures().items() <= result.items() and result["word_error_rate"] > 0
    assert result["candidate_bytes"] == sum(f.stat().st_size for f in folders[1].glob("*.onnx"))


def test_words_are_counted_as_speech_recognition_counts_them():
    texts = TextTotals()
    texts.add("The cat sat, on the mat.", "the cat sat on the MAT", "A cat sat on the mat")
    texts.add("it isn't a dog", "it is not dog today")  # two replaced and one more
    texts.add("你好世界", "你好世")
    figures = texts.figures()
    assert (figures["same_text"], figures["word_error_rate"]) == (1 / 3, 4 / 14)
    assert (figures["transcripts"], figures["transcript_error_rate"]) == (1, 1 / 6)


@pytest.mark.parametrize(
    ("later", "limit", "failure"),
    [
        (HEAD, [], "the same model"),
        (NOISY, ["--max-word-error-rate", "0.01"], "the word error rate is"),
        (NOISY, ["--max-kl", "1e-4"], "KL is"),
        (HEAD * np.nan, [], "holds NaN"),
    ],
)
def test_a_fault_in_the_later_steps_alone_fails(tmp_path, text, capsys, later, limit, failure):
    paths = save(tmp_path / "a"), save(tmp_path / "b", later=later), "--text", text
    with pytest.raises(SystemExit) as stop:
        main(["compare", *map(str, paths), *limit, "--html", str(tmp_path / "report.html")])
    assert stop.value.code == 1 and failure in capsys.readouterr().err
    assert failure in (tmp_path / "report.html").read_text()


def test_recordings_are_cut_into_clips_and_held_to_their_transcripts(tmp_path):
    (speech := tmp_path / "speech").mkdir()
    for name, seconds, rate in (("short.WAV", 0.5, 44100), ("long.flac", 2.5, 8000)):
        soundfile.write(speech / name, RANDOM.uniform(-1, 1, (int(seconds * rate), 2)), rate)
        (speech / name).with_suffix(".txt").write_text("one two\r\nthree\n")
    folders = save(tmp_path / "a", reads="audio"), save(tmp_path / "b", NOISY, reads="audio")
    result = onnxq.compare(*folders, audio=speech)
    assert (result["examples"], result["transcripts"]) == (4, 1)
    assert result["reference_transcript_error_rate"] >= 1
    for name, key in (("encoder", "input_features"), ("decoder", "encoder_hidden_states")):
        samples = load_samples(load(folders[0] / f"{name}_model.onnx"), speech)
        assert [sample[key].size for sample in samples] == [6400] * 4
    with pytest.raises(onnxq.InputError, match="with --audio"):
        onnxq.compare(*folders, text=speech / "long.txt")


def test_each_decoder_is_calibrated_on_what_it_reads_in_use(tmp_path, text):
    folder = save(tmp_path / "a")
    encoded = {TABLE[byte_tokenizer().encode(line).ids].tobytes() for line in LINES}
    first = load_samples(load(folder / "decoder_model.onnx"), text)
    assert {sample["encoder_hidden_states"].tobytes() for sample in first} == encoded
    assert len({sample["input_ids"].tobytes() for sample in first}) > len(LINES)

    later = load_samples(load(folder / "decoder_with_past_model.onnx"), text)
    ids = first[0]["input_ids"][0]
    for step, sample in enumerate(later[: len(ids) - 1], start=1):
        assert sample["input_ids"].tolist() == [[ids[step]]]
        np.testing.assert_array_equal(sample[OWN][0], TABLE[ids[:step]])
        np.testing.assert_array_equal(sample[CROSS], first[0]["encoder_hidden_states"])
        assert sample[CROSS] is later[0][CROSS]  # held once, however long the answer


@pytest.mark.filterwarnings("ignore::onnxq.OnnxqWarning")
@pytest.mark.parametrize("merge", [False, True])
def test_calibration_lowers_a_folders_loss(tmp_path, text, merge):
    folder, losses = save(tmp_path / "a", merge=merge), []
    (tmp_path / "train.txt").write_text(prose(24, seed=1))
    for calibration in (None, tmp_path / "train.txt"):
        onnxq.rewrite(
            folder, tmp_path / "b", calibration=calibration, sites="weight:mix", compute="float"
        )
        losses.append(onnxq.compare(folder, tmp_path / "b", text=text)["relative_error"])
    assert losses[1] < 0.7 * losses[0]


def test_one_graph_of_each_folder_compares_by_site(tmp_path, text):
    folder = save(tmp_path / "a")
    onnxq.rewrite(folder, tmp_path / "b")
    graphs = folder / "decoder_model.onnx", tmp_path / "b" / "decoder_model.onnx"
    with pytest.raises(onnxq.InputError, match="the other side is not"):
        onnxq.compare(folder, graphs[1])
    result = onnxq.compare(*graphs, text=text, by_site=True)
    assert result["predictions"] == len(LINES) * (POSITIONS - 1)
    assert "head" in [site["weight"] for site in result["sites"]]


@pytest.mark.parametrize("merge", [False, True])
def test_a_folder_compares_by_site(tmp_path, text, merge):
    folder, page = save(tmp_path / "a", merge=merge), tmp_path / "report.html"
    onnxq.rewrite(folder, tmp_path / "b", bits=4, sites="weight:*")
    result = onnxq.compare(folder, tmp_path / "b", text=text, by_site=True, html=page)
    sites = {(site["graph"], site["weight"]): site for site in result["sites"]}
    assert sites.keys() == {
        ("encoder_model", "table"),
        *(("decoder_model", name) for name in ("table", "mix", "head")),
    }
    assert all(0 < site["own_error"] < 0.3 and site["effect"] > 0 for site in sites.values())
    assert sites["encoder_model", "table"]["bytes"] > sites["decoder_model", "table"]["bytes"] == 0
    assert "The encoder" in page.read_text() and "The decoder" in page.read_text()

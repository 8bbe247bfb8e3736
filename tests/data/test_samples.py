import json
import re

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers

from models.export import byte_tokenizer
from onnxq import InputError, OnnxqWarning
from onnxq.data.arrays import array_samples, random_samples
from onnxq.data.text import read_documents
from onnxq.data.windows import leading_text, token_windows
from onnxq.graph import load
from onnxq.model.interface import Interface
from onnxq.rewriter.calibration import load_samples
from tests.graphs import bigram, parsed, square_product
from tests.samples import prose

TEXT = "Größe first line\nsecond 行\n"
RECORDS = "".join(json.dumps({"text": t}, ensure_ascii=False) + "\n" for t in TEXT.splitlines())


def documents(path, **options):
    return ["".join(parts) for parts in read_documents(path, **options)]


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\n\n", "\r\n \t\r\n"])
def test_files_read_the_same_however_they_were_saved(tmp_path, encoding, newline):
    for name, clean, expected in (("a.txt", TEXT, [TEXT]), ("a.JSONL", RECORDS, TEXT.splitlines())):
        (tmp_path / name).write_bytes(clean.replace("\n", newline).encode(encoding))
        assert documents(tmp_path / name, blank_lines=False) == expected


def test_a_text_to_compare_on_keeps_its_blank_lines(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"\xef\xbb\xbfa\r\n \r\nb")
    assert documents(tmp_path / "a.txt") == ["a\n \nb"]
    assert documents(tmp_path / "a.txt", blank_lines=False) == ["a\nb\n"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "Größe".encode("latin-1"), "not UTF-8"),
        ("a.txt", b"abc\0\0\0", "NUL"),
        ("a.jsonl", b'{"text": "a"}\n{oops\n', "line 2: not JSON"),
        ("a.jsonl", b'{"txt": "a"}\n', "Did you mean 'txt'"),
        ("a.jsonl", b'{"text": 3}\n', "must be a string"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        documents(tmp_path / name)


def test_a_long_text_tokenizes_as_it_would_whole(tmp_path):
    text = prose(3000).replace(".\n", ". \n \n")
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.train_from_iterator([text[:3000]], trainers.BpeTrainer(show_progress=False))
    (tmp_path / "a.txt").write_text(text)
    windows = token_windows(read_documents(tmp_path / "a.txt"), tokenizer, 99, special_tokens=False)
    assert np.concatenate(list(windows)).tolist() == tokenizer.encode(text).ids


class Watched:
    """A tokenizer that notes the longest text that it is given."""

    def __init__(self):
        self.tokenizer, self.longest = byte_tokenizer(), 0

    def encode(self, text, **options):
        self.longest = max(self.longest, len(text))
        return self.tokenizer.encode(text, **options)


@pytest.mark.parametrize("word", ["word ", "字"])
def test_a_long_record_is_tokenized_as_far_as_it_is_used(word):
    text, watched = word * 1_000_000, Watched()
    expected = byte_tokenizer().encode(text[:99]).ids[:99]
    assert next(token_windows([[text]], watched, 99, special_tokens=False)).tolist() == expected
    start = leading_text(watched, text, 99)
    assert byte_tokenizer().encode(start).ids[:99] == expected and len(start) < 400
    assert watched.longest < 300_000


def test_each_window_gets_the_special_tokens():
    tokenizer = byte_tokenizer()
    tokenizer.post_processor = processors.TemplateProcessing("< $A >", None, [("<", 7), (">", 9)])
    windows = token_windows([["aaaaa"], [""], ["a"]], tokenizer, 5, special_tokens=True)
    a = tokenizer.token_to_id("a")
    assert [w.tolist() for w in windows] == [[7, a, a, a, 9], [7, a, a, 9], [7, a, 9]]


def test_calibration_windows_come_from_all_over_a_long_file(llama, tmp_path):
    (tmp_path / "a.txt").write_text("a" * 50_000 + "b" * 50_000)
    samples = load_samples(load(llama), tmp_path / "a.txt", blend=False)
    ids = np.concatenate([sample["input_ids"].ravel() for sample in samples])
    assert 16384 <= len(ids) < 17000
    assert 0.25 < (ids == byte_tokenizer().token_to_id("b")).mean() < 0.75


@pytest.mark.parametrize(
    ("batch", "shape", "expected"),
    [
        ("n", (3, 64), [(1, 64)] * 3),
        ("n", (3, 5, 64), [(5, 64)] * 3),
        ("n", (64,), [(1, 64)]),
        ("2", (6, 64), [(2, 64)] * 3),
    ],
)
def test_arrays_are_cut_into_samples(batch, shape, expected):
    model = parsed(f"(float[{batch}, 64] x) => (float[{batch}, 64] y) {{ y = Relu(x) }}")
    samples = array_samples({"x": np.ones(shape)}, Interface(model.graph))
    assert [sample["x"].shape for sample in samples] == expected
    assert samples[0]["x"].dtype == np.float32


@pytest.mark.parametrize(
    ("model", "arrays", "message"),
    [
        (square_product(), {"xx": np.ones((2, 64))}, "Did you mean 'x'"),
        (square_product(), {"x": np.ones((2, 63))}, "has shape [2, 63]"),
        (square_product(), {"x": np.full((2, 64), np.nan)}, "NaN"),
        (square_product(), {"x": np.ones((0, 64))}, "empty"),
        (bigram(np.eye(5)), {"input_ids": [[1, 5]]}, "outside the model's 0 to 4"),
        (bigram(np.eye(5)), {"input_ids": [[1.5, 2]]}, "do not fit int64"),
        (
            bigram(np.eye(5)),
            {"input_ids": [[1]], "attention_mask": [[1], [1]]},
            "different numbers",
        ),
    ],
)
def test_bad_arrays_are_named(model, arrays, message):
    with pytest.raises(InputError, match=re.escape(message)):
        array_samples(arrays, Interface(model.graph))


def test_a_npz_file_is_checked(tmp_path):
    interface = Interface(square_product().graph)
    np.savez(tmp_path / "extra.npz", x=np.ones((2, 64)), labels=np.ones(2))
    with pytest.warns(OnnxqWarning, match="no input 'labels'"):
        array_samples(tmp_path / "extra.npz", interface)
    np.savez(tmp_path / "pickled.npz", x=np.array([{}]))
    (tmp_path / "text.npz").write_text("hello")
    for name in ("pickled.npz", "text.npz", "missing.npz"):
        with pytest.raises(InputError, match=name):
            array_samples(tmp_path / name, interface)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("layout", [np.ascontiguousarray, np.asfortranarray])
@pytest.mark.parametrize("dtype", ["<f4", ">f8"])
def test_a_npz_file_reads_the_same_however_it_was_saved(tmp_path, save, layout, dtype):
    x = np.arange(131 * 64).reshape(131, 64)
    save(tmp_path / "a.npz", x=layout(x.astype(dtype)))
    samples = array_samples(tmp_path / "a.npz", Interface(square_product().graph))
    np.testing.assert_array_equal(np.concatenate([sample["x"] for sample in samples]), x)


def test_random_ids_cover_the_table_and_stay_inside_it():
    samples = random_samples(Interface(bigram(np.eye(7)).graph), 4, 32, seed=0)
    assert set(np.concatenate([sample["input_ids"].ravel() for sample in samples])) == set(range(7))

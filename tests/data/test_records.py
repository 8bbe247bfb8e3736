import csv
import io
import json
import tracemalloc

import pytest

from onnxq import InputError, OnnxqWarning
from onnxq.data.text import read_documents, read_records

PAIRS = [["Größe, or size?", 'He said "9"; no'], ["second 行", "two\nlines"]]


def json_lines(make):
    return "".join(json.dumps(make(*pair)) + "\n" for pair in PAIRS)


def table(header, delimiter=",", above=""):
    text = io.StringIO(above)
    text.seek(len(above))
    rows = [[number, *pair] for number, pair in enumerate(PAIRS)]
    csv.writer(text, delimiter=delimiter).writerows([header, rows[0], ["", "", ""], rows[1]])
    return text.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", json_lines(lambda q, p: {"id": 1, "passage": p, "query": q})),
        ("a.jsonl", json_lines(lambda q, p: {"Query": q, "text": p, "negative": None})),
        ("a.jsonl", json_lines(lambda q, p: {"query": q, "pos": [p], "neg": []})),
        ("a.jsonl", json_lines(lambda q, p: {"query": q, "documents": [{"text": p}]})),
        ("a.jsonl", json_lines(lambda q, p: {"premise": q, "hypothesis": p, "label": 0})),
        ("a.json", json_lines(lambda q, p: {"sentence1": q, "sentence2": p})),
        ("a.jsonl", json_lines(lambda q, p: {"text": q, "text_pair": p, "answer": "no"})),
        ("a.jsonl", json_lines(lambda q, p: [q, p])),
        ("a.json", json.dumps([{"question": q, "context": p} for q, p in PAIRS], indent=2)),
        ("a.jsonl", json.dumps(PAIRS)),
        ("a.csv", table(["id", "query", "passage"])),
        ("a.CSV", table(["", "Question", "Answer"], ";", above="Our questions;;\r\n\r\n")),
        ("a.tsv", table(["idx", "sentence1", "sentence2"], "\t")),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_pairs_read_the_same_in_every_form(tmp_path, name, content, encoding):
    (tmp_path / name).write_bytes(content.encode(encoding))
    assert list(read_records(tmp_path / name)) == PAIRS


def test_passages_without_their_query_are_lone_texts(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"query": " ", "passages": ["one", "two"]}')
    assert list(read_records(tmp_path / "a.jsonl")) == [["one"], ["two"]]


def test_a_lone_column_keeps_its_commas(tmp_path):
    (tmp_path / "a.csv").write_text('text\none, two\n"three, four"\n')
    assert list(read_records(tmp_path / "a.csv")) == [["one, two"], ["three, four"]]


def test_a_table_without_a_header_is_plain_text(tmp_path):
    (tmp_path / "a.csv").write_text("one,1\ntwo,0\n")
    with pytest.warns(OnnxqWarning, match="no header"):
        assert ["".join(parts) for parts in read_documents(tmp_path / "a.csv")] == [
            "one,1\ntwo,0\n"
        ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,label\na,1\nb, c,0\n", "line 3: it has 3 cells"),
        ("a.csv", 'text,label\n"a,1\nb,0\n', "unexpected end of data"),
        ("a.jsonl", '{"query": "a", "passages": [1]}', '"passages" must be a string'),
        ("a.json", '["a", {"title": "b"}]', "item 2: expected an object"),
        ("a.json", '["a", "b" "c"]', "item 3: not JSON"),
        ("a.json", '["a",\n{"text": "b', "item 2: not JSON"),
        ("a.json", '["a",\n"b"] "c"', "more after the end"),
        ("a.jsonl", '{"messages": [{"role": "user"}]}', "line 1: message 1 must be"),
    ],
)
def test_a_bad_record_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        list(read_records(tmp_path / name))


LONG = "A small model reads, and guesses. " * 6000


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", f'id,text\n1,short\n2,"{LONG}"\n'),
        ("a.tsv", f"text\nshort\n{LONG}\n"),
        ("a.jsonl", f'["short"]\n["{LONG}"]\n'),
        ("a.json", json.dumps(["short", {"text": LONG}])),
        ("a.json", json.dumps([{"text": "short"}, LONG], indent=1)),
    ],
    ids=range(5),
)
def test_a_long_text_is_read_in_every_form(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    usual_limit = csv.field_size_limit()
    assert list(read_records(tmp_path / name)) == [["short"], [LONG.strip()]]
    assert csv.field_size_limit() == usual_limit


@pytest.mark.parametrize("indent", [None, 1])
def test_a_json_list_is_read_as_far_as_it_is_used(tmp_path, indent):
    texts = [f'text {number}, "with" ] marks [' * 9 for number in range(8000)]
    (tmp_path / "a.json").write_text(json.dumps([{"text": t} for t in texts], indent=indent))
    tracemalloc.start()
    next(read_records(tmp_path / "a.json"))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1e6
    assert [text for (text,) in read_records(tmp_path / "a.json")] == texts


def test_a_record_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("onnxq.data.text.LONGEST_RECORD", 1000)
    (tmp_path / "a.jsonl").write_text(f'"short"\n"{LONG}"\n')
    with pytest.raises(InputError, match="line 2: it has over 1,000 characters"):
        list(read_records(tmp_path / "a.jsonl"))

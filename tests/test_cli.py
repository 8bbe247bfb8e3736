"""What all commands share: an error is one line, or JSON, and never exit 1; progress is shown."""

import json
from types import SimpleNamespace

import pytest

from onnxq import cli, terminal
from onnxq.rewriter import rewriting


def failure(capsys, *arguments):
    with pytest.raises(SystemExit) as exit:
        cli.main([*arguments, "--json"])
    out, error = capsys.readouterr()
    assert exit.value.code == 2 and "Traceback" not in error
    return json.loads(out)["error"]


@pytest.mark.parametrize("command", [*cli.COMMANDS, "frobnicate"])
def test_an_unknown_option_or_command_under_json(command, capsys):
    assert "frobnicate" in failure(capsys, command, "--frobnicate")


@pytest.mark.parametrize(
    ("arguments", "cause"), [("rewrite", "MODEL"), ("rewrite m.onnx --bits many", "--bits")]
)
def test_a_missing_or_malformed_value_under_json(arguments, cause, capsys):
    assert cause in failure(capsys, *arguments.split())


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (MemoryError(), "out of memory"),
        (MemoryError("Unable to allocate 9 TiB"), "out of memory: Unable to allocate 9 TiB"),
        (KeyError("k"), "unexpected KeyError in onnxq"),
    ],
)
def test_an_error_that_is_no_failed_check(error, message, capsys, monkeypatch):
    def fail(_):
        raise error

    monkeypatch.setattr(rewriting, "open_bundle", fail)
    assert failure(capsys, "rewrite", "m.onnx").startswith(message)


def test_progress_in_a_log_gives_the_time_left(capsys, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(terminal, "time", clock)
    now = 0
    with terminal.progress("Work", 10) as advance:
        for amount in (1, 8, 1):
            now += 60 * amount
            advance(amount)
    assert capsys.readouterr().err.splitlines() == [
        "Work: 10%, about 9 min left",
        "Work: 90%, about 60 s left",
        "Work: 100%",
    ]

"""Whatever goes wrong, a command prints one line, gives JSON if asked, and does not exit 1."""

import json

import pytest

from onnxq import cli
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

    monkeypatch.setattr(rewriting, "load", fail)
    assert failure(capsys, "rewrite", "m.onnx").startswith(message)

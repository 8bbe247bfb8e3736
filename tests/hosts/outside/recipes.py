"""One section of docs/hosts.md, run in the current folder."""

import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from onnxq.cli import main
from tests.manual.pages import ROOT

_OUR_MATMULS = {"Int4MatMul", "Int8MatMul", "QuantMatMul"}
# Makes each session record its ops, to show whether it ran our kernels or their function bodies.
_BEFORE = """
import json, onnxruntime
sessions, open_session = [], onnxruntime.InferenceSession.__init__

def open_profiled(self, path, sess_options=None, **options):
    sess_options = sess_options or onnxruntime.SessionOptions()
    sess_options.enable_profiling = True
    sess_options.profile_file_prefix = f"profile{len(sessions)}"
    open_session(self, path, sess_options, **options)
    sessions.append(self)

onnxruntime.InferenceSession.__init__ = open_profiled
"""
_AFTER = """
profiles = [json.load(open(session.end_profiling())) for session in sessions]
ops = [sorted({event["args"].get("op_name", "") for event in events}) for events in profiles]
print(json.dumps([result, ops]))
"""


class Recipe:
    def __init__(self, heading, python):
        page = (ROOT / "docs/hosts.md").read_text("utf-8")
        self._text = page.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
        self._python = python

    def commands(self, program):
        lines = re.findall(rf"^    {program} (.*)", self._text, re.MULTILINE)
        return [shlex.split(line, comments=True) for line in lines]

    def prepare(self):
        """Run the onnxq commands, but for an export that is there already."""
        for words in self.commands("onnxq"):
            if words[0] != "export" or not Path(words[-1]).exists():
                with pytest.raises(SystemExit) as stop:
                    main(words)
                assert stop.value.code == 0, words

    @property
    def code(self):
        return re.search(r"^```\w+\n(.*?)^```", self._text, re.DOTALL | re.MULTILINE)[1]

    def python(self, code):
        """The `result` that the code sets, and for each session whether it ran our kernels.

        It runs in the second environment, with onnxq as the wheel installed it, and with no hub.
        """
        ours = ("PYTHONPATH", "ONNXQ_LIBRARY")
        environment = {name: value for name, value in os.environ.items() if name not in ours}
        environment |= {"HF_HOME": os.path.abspath("hub"), "HF_HUB_OFFLINE": "1"}
        environment |= {"HF_DATASETS_OFFLINE": "1", "ORT_DISABLE_TELEMETRY": "1"}
        command = [self._python, "-c", _BEFORE + code + _AFTER]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-4000:]
        result, ops = json.loads(done.stdout.splitlines()[-1])
        return result, [not _OUR_MATMULS.isdisjoint(names) for names in ops]

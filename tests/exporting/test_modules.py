import numpy as np
import pytest
import torch

import onnxq
from onnxq import CheckFailed, InputError


class Tagger(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head = torch.nn.Embedding(10, 8), torch.nn.Linear(8, 3)
        self.dropout = torch.nn.Dropout()

    def forward(self, ids, mask, gain=1.0):
        hidden = self.dropout(self.table(ids)) * mask[..., None] * gain
        return {"tags": self.head(hidden), "extra": (hidden.sum(1), None)}


class ByLength(torch.nn.Module):
    """Gives the tracer the wrong answer for all but the example's length."""

    def forward(self, x):
        return x * (3 if torch.compiler.is_exporting() else x.shape[1])


@torch.no_grad()
def test_a_module_gets_free_axes_and_keeps_its_mode(tmp_path):
    module, example = Tagger().train(), torch.tensor([[1, 2, 3, 4]])
    result = onnxq.export(module, tmp_path, (example, example > 1, 2.0))
    assert module.training and module.dropout.training
    assert (result["inputs"], result["outputs"]) == (["ids", "mask"], ["tags", "extra.0"])
    assert {"batch = 2", "sequence = 1"} <= {check["case"] for check in result["checks"]}

    ids = torch.arange(21).reshape(3, 7) % 10
    feeds = {"ids": ids.numpy(), "mask": (ids > 2).numpy()}
    (tags,) = onnxq.session(result["output"]).run(["tags"], feeds)
    expected = module.eval()(ids, ids > 2, 2.0)["tags"]
    np.testing.assert_allclose(tags, expected, atol=1e-5, equal_nan=False)


@torch.no_grad()
def test_nested_arguments_become_separate_inputs(tmp_path):
    module, (x, h, c) = torch.nn.LSTMCell(4, 4), torch.randn(3, 5, 4)
    result = onnxq.export(module, tmp_path, (x[:2], (h[:2], c[:2])))
    feeds = {"input": x.numpy(), "hx.0": h.numpy(), "hx.1": c.numpy()}
    actual = onnxq.session(result["output"]).run(["output.0", "output.1"], feeds)
    np.testing.assert_allclose(actual, torch.stack(module(x, (h, c))), atol=1e-5, equal_nan=False)


def test_chosen_axes_and_float16(tmp_path):
    module, example = torch.nn.Conv2d(2, 3, 3), {"input": torch.randn(2, 2, 6, 6)}
    axes = {"input": {2: "height"}}
    result = onnxq.export(module, tmp_path, example, dtype="float16", dynamic_axes=axes)
    (port,) = onnxq.session(result["output"]).get_inputs()
    assert (port.shape, port.type) == ([2, 2, "height", 6], "tensor(float16)")
    assert module.weight.dtype == torch.float32


def test_a_trace_that_is_right_only_at_its_own_shape_fails(tmp_path):
    with pytest.raises(CheckFailed, match="sequence = 1"):
        onnxq.export(ByLength(), tmp_path, torch.ones(2, 3, 4))


class Branching(torch.nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


@pytest.mark.parametrize(
    ("module", "example", "options", "message"),
    [
        (Tagger(), None, {}, "needs example_inputs"),
        (Tagger(), torch.ones(2), {}, "fails on example_inputs"),
        (Tagger(), np.ones(2), {}, "not a numpy array"),
        (Branching(), torch.ones(2), {}, "cannot trace Branching"),
        (Branching(), torch.ones(2), {"dynamic_axes": {"y": {0: "n"}}}, "the inputs are x"),
        (Branching(), torch.ones(2), {"dtype": "int8"}, "dtype must be"),
        (Branching(), torch.ones(2), {"target": "ort"}, "for 4-bit checkpoints"),
        (42, torch.ones(2), {}, "got int"),
    ],
)
def test_bad_input_is_refused(tmp_path, capsys, module, example, options, message):
    with pytest.raises(InputError, match=message):
        onnxq.export(module, tmp_path / "out", example, **options)
    assert not list(tmp_path.iterdir())
    assert capsys.readouterr() == ("", "")

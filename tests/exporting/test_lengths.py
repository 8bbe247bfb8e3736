"""A branch on a length is kept in the graph or refused, and never frozen."""

import numpy as np
import pytest
import torch

import onnxq
from onnxq import InputError
from tests.exporting.helpers import assert_close, tiny_decoder
from tests.hub_models import VOCABULARY


class Of(torch.nn.Module):
    """A function of x [batch, length, width] and of its length."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x, x.shape[1])


def at_most(limit, x, n):
    if n > limit:
        raise ValueError("too long")
    return x.cumsum(1)


RIGHT_EVERYWHERE = {
    "the last 64": lambda x, n: (x[:, -64:] if n > 64 else x).mean(1),
    "padding": lambda x, n: torch.nn.functional.pad(x, (0, 0, 0, -n % 5)) if n % 5 else x + 0,
    "a limit": lambda x, n: at_most(100_000, x, n),
}


@pytest.mark.parametrize("name", RIGHT_EVERYWHERE)
def test_the_branch_that_serves_every_length_is_the_one_exported(name, tmp_path):
    module = Of(RIGHT_EVERYWHERE[name])
    session = onnxq.session(onnxq.export(module, tmp_path, torch.ones(2, 10, 4))["output"])
    for length in (1, 9, 10, 64, 65, 203):
        x = torch.randn(1, length, 4, generator=torch.Generator().manual_seed(length))
        assert_close(session.run(None, {"x": x.numpy()})[0], module(x), "float32")


TWO_BEHAVIOURS = {
    "sequence = 603": lambda x, n: x * (2 if n > 300 else 3),
    "sequence = 77": lambda x, n: x * (2 if n == 77 else 3),
    "sequence = 2": lambda x, n: x * (2 if n < 5 else 3),
    "batch = 103": lambda x, n: x * (2 if x.shape[0] > 50 else 3),
    "sequence = 1003": lambda x, n: x * (3 if n <= 40 else 3 if n <= 500 else 2),
    "too many other sizes": lambda x, n: x * (int(n) if n > 20 else 3),
    "too long to check": lambda x, n: x * (2 if n > 50_000 else 3),
}


@pytest.mark.parametrize("message", TWO_BEHAVIOURS)
def test_a_module_with_two_behaviours_is_refused(message, tmp_path):
    with pytest.raises(InputError, match=f"Of takes another branch at .*{message}"):
        onnxq.export(Of(TWO_BEHAVIOURS[message]), tmp_path, torch.zeros(2, 10, 4))
    assert not list(tmp_path.iterdir())


def test_the_advice_to_fix_the_axis_works(tmp_path):
    module, x = Of(TWO_BEHAVIOURS["too long to check"]), torch.ones(2, 10, 4)
    with pytest.raises(InputError, match="dynamic_axes without that axis"):
        onnxq.export(module, tmp_path, x)
    result = onnxq.export(module, tmp_path, x, dynamic_axes={"x": {0: "batch"}})
    assert onnxq.session(result["output"]).get_inputs()[0].shape == ["batch", 10, 4]


@torch.no_grad()
def test_dynamic_rope_follows_the_length_and_is_checked_on_both_sides(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    model = tiny_decoder("llama", rope_parameters=rope, max_position_embeddings=24)
    result = onnxq.export(model, tmp_path, cache=False)
    assert {"sequence = 24", "position = 24"} <= {check["case"] for check in result["checks"]}
    for length in (24, 25, 90):  # in rising order, since torch remembers the longest
        ids = np.random.default_rng(0).integers(VOCABULARY, size=(1, length))
        feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        feeds["position_ids"] = np.arange(length)[None]
        (logits,) = onnxq.session(result["output"]).run(None, feeds)
        assert_close(logits, model(torch.from_numpy(ids)).logits, "float32")

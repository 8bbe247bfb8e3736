import numpy as np
import pytest

import onnxq
from tests import graphs
from tests.graphs import node, normal, ternary

NORMS = {
    "fused": [node("LayerNormalization", ["x", "gain", "bias"], ["h"])],
    "spelled out": [node("Mul", ["gain", "x"], ["g"]), node("Add", ["g", "bias"], ["h"])],
}


def head_after(norm, largest_gain):
    gain, weight = np.ones(64, np.float32), ternary(64, 100)
    gain[::32], weight[::32] = largest_gain, 0
    head = node("MatMul", ["h", "w"], ["y"])
    head.metadata_props.add(key="onnxq.site", value="lm_head")
    feeds = {"x": normal(9, 64)}
    constants = {"gain": gain, "bias": normal(64), "w": weight}
    return graphs.model([*NORMS[norm], head], feeds, constants), feeds


@pytest.mark.parametrize("norm", NORMS)
def test_a_head_behind_outlier_gains_multiplies_in_float(norm):
    original, feeds = head_after(norm, 50)
    graphs.assert_runs_alike(original, onnxq.rewrite(original).model, feeds)
    with pytest.raises(AssertionError):
        graphs.assert_runs_alike(
            original, onnxq.rewrite(original, compute="int8").model, feeds, 0.02
        )
    assert onnxq.rewrite(head_after(norm, 3)[0])["weights"][0]["compute"] == "int8"

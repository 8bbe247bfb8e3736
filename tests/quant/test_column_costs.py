"""What budgets and the `auto` method ask of the quantizer."""

from itertools import product

import numpy as np
import pytest

from onnxq.quant import WeightFormat, quantize_rows, scale_type
from onnxq.quant.packing import KERNEL_BITS
from onnxq.quant.quantizer import scale_types


@pytest.mark.parametrize(("bits", "block"), [(2, 16), (4, 32), (5, 128), (4, "channel")])
def test_costs_move_the_error_to_cheap_columns(bits, block):
    random = np.random.default_rng(0)
    rows, costs = random.standard_normal((64, 200)), np.where(random.random(200) < 0.1, 100.0, 1.0)
    format = WeightFormat(bits, block)
    plain, weighed, even = (
        (np.square(quantize_rows(rows, format, costs=given).dequantize() - rows) @ costs).sum()
        for given in (None, costs, np.full(200, 1e-9))
    )
    assert weighed < 0.9 * plain
    assert even == plain


def test_scale_types_agree_with_quantizing():
    blocks = (16, 32, 64, 128, "channel")
    formats = [WeightFormat(*each) for each in product(KERNEL_BITS, blocks, (False, True))]
    seen = set()
    for size in (1e-6, 1e-4, 1e-3, 1, 2e4):
        rows = np.random.default_rng(0).standard_normal((5, 150))
        rows[2, 128:] *= size
        types = scale_types(rows, formats)
        assert types == {format: scale_type(rows, format) for format in formats}
        seen.add(frozenset(types.values()))
    assert len(seen) > 1

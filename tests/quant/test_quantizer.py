import ml_dtypes
import numpy as np
import pytest

import onnxq
from onnxq import InputError, QuantizedWeight

BLOCK_SIZES = [16, 32, 64, 128, "auto", "channel", "tensor"]


def random_weight(k=200, n=37, seed=0):
    return np.random.default_rng(seed).standard_t(5, (k, n)).astype(np.float32)


def relative_error(weight, **options):
    restored = onnxq.quantize(weight, **options).dequantize().astype(np.float64)
    return np.linalg.norm(restored - weight) / np.linalg.norm(weight.astype(np.float64))


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("block_size", [16, 32, 64, 128, "channel"])
def test_rtn_follows_the_formulas(block_size, symmetric):
    weight = random_weight()
    result = onnxq.quantize(weight, method="rtn", block_size=block_size, symmetric=symmetric)
    restored, length = result.dequantize(), 200 if block_size == "channel" else block_size
    for column in range(weight.shape[1]):
        for index, start in enumerate(range(0, 200, length)):
            block = weight[start : start + length, column]
            low, high = min(float(block.min()), 0), max(float(block.max()), 0)
            scale = max(high, -low) / 7 if symmetric else (high - low) / 15
            zero = 0 if symmetric else round(-8 - low / scale)
            stored = np.float32(np.float16(scale))
            assert result.scales[column, index] == stored
            codes = np.clip(np.rint(block / stored) + zero, -8, 7)
            expected = (codes - zero) * stored
            np.testing.assert_array_equal(restored[start : start + length, column], expected)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("block_size", BLOCK_SIZES)
def test_search_beats_rtn(block_size, symmetric, bits):
    options = {"block_size": block_size, "symmetric": symmetric, "bits": bits}
    weight = random_weight()
    assert relative_error(weight, **options) < relative_error(weight, method="rtn", **options)


def test_shorter_blocks_cost_bytes_and_lose_less():
    weight = random_weight(512)
    sizes = [16, 32, 64, 128, "channel", "tensor"]
    statistics = [onnxq.quantize(weight, block_size=size).statistics() for size in sizes]
    assert np.all(np.diff([entry["bytes"] for entry in statistics]) < 0)
    assert np.all(np.diff([entry["relative_error"] for entry in statistics]) > 0)
    assert [entry["blocks"] for entry in statistics] == [37 * 32, 37 * 16, 37 * 8, 37 * 4, 37, 1]


@pytest.mark.parametrize(
    ("count", "expected"), [(511, 16), (512, 32), (4095, 32), (4096, 64), (32767, 64), (32768, 128)]
)
def test_auto_goes_by_element_count(count, expected):
    assert onnxq.quantize(np.ones(count), block_size="auto").block_size == expected


@pytest.mark.parametrize("method", ["rtn", "search"])
@pytest.mark.parametrize("symmetric", [False, True])
class TestAwkwardBlocks:
    def test_block_far_from_zero(self, method, symmetric):
        block = np.linspace(10, 11, 32)
        restored = onnxq.quantize(block, method=method, symmetric=symmetric).dequantize()
        assert np.abs(restored - block).max() < (0.8 if symmetric else 0.5)

    @pytest.mark.parametrize("value", [0.0, 3.25, -3.25])
    def test_constant_block(self, method, symmetric, value):
        result = onnxq.quantize(np.full(32, value), method=method, symmetric=symmetric)
        np.testing.assert_allclose(result.dequantize(), value, rtol=1e-3)
        assert result.scales.min() > 0

    @pytest.mark.parametrize("sign", [1, -1])
    def test_lone_outlier_is_kept(self, method, symmetric, sign):
        block = np.linspace(-0.1, 0.1, 32)
        block[5] = 50 * sign
        restored = onnxq.quantize(block, method=method, symmetric=symmetric).dequantize()
        assert restored[5] == pytest.approx(50 * sign, rel=0.01)

    def test_blocks_stay_in_their_column(self, method, symmetric):
        weight = random_weight(40, 6) * np.float32([1e-2, 1e2] * 3)
        restored = onnxq.quantize(weight, method=method, symmetric=symmetric).dequantize()
        assert np.all(
            np.linalg.norm(restored - weight, axis=0) < 0.2 * np.linalg.norm(weight, axis=0)
        )

    @pytest.mark.parametrize("factor", [1e-30, 1e-8, 1e7, 1e36])
    @pytest.mark.parametrize("block_size", [32, "tensor"])
    def test_scales_outside_float16(self, method, symmetric, factor, block_size):
        options = {"method": method, "symmetric": symmetric, "block_size": block_size}
        weight = random_weight()
        assert onnxq.quantize(weight * factor, **options).scales.dtype == np.float32
        expected = pytest.approx(relative_error(weight, **options), rel=0.01)
        assert relative_error(weight * factor, **options) == expected

    @pytest.mark.parametrize("block_size", [128, "tensor"])
    @pytest.mark.parametrize("sign", [1, -1])
    def test_clipping_trims_both_ends(self, method, symmetric, block_size, sign):
        block = np.linspace(-1, 1, 128)
        block[60] = 100 * sign
        options = {"method": method, "symmetric": symmetric, "block_size": block_size}
        restored = onnxq.quantize(block, clip_percentile=96, **options).dequantize()
        assert 0.8 < restored[60] * sign < 1.2
        assert np.abs(np.delete(restored - block, 60)).max() < 0.2


def test_clipping_at_100_percent_is_no_clipping():
    weight = random_weight()
    assert relative_error(weight, clip_percentile=100) == pytest.approx(relative_error(weight))


def test_packed_and_unpacked_storage_agree():
    weight = random_weight(k=33)
    packed, unpacked = onnxq.quantize(weight), onnxq.quantize(weight, packed=False)
    assert packed.codes.shape == (37, 17) and unpacked.codes.shape == (37, 33)
    np.testing.assert_array_equal(packed.codes & 15, unpacked.codes[:, 0::2])
    np.testing.assert_array_equal(packed.codes[:, :-1] >> 4, unpacked.codes[:, 1::2])
    np.testing.assert_array_equal(packed.dequantize(), unpacked.dequantize())
    np.testing.assert_array_equal(packed.unpack().pack().codes, packed.codes)
    with pytest.raises(InputError, match="packed codes must be"):
        QuantizedWeight(unpacked.codes, unpacked.scales, unpacked.zeros, 4, 32, 33, packed=True)


def test_statistics():
    weight = random_weight(256, 8)
    result = onnxq.quantize(weight)
    assert result.statistics() == pytest.approx(
        {
            "blocks": 64,
            "bytes": 1024 + 128 + 32,
            "bits_per_weight": 4.625,
            "compression_ratio": 32 / 4.625,
            "mean_scale": result.scales.astype(float).mean(),
            "rms_error": np.sqrt(np.mean((result.dequantize() - weight) ** 2)),
            "relative_error": relative_error(weight),
        },
        rel=1e-4,
    )


@pytest.mark.parametrize("seed", range(40))
def test_any_shape_axis_and_type_stays_within_a_step(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(1, 70, rng.integers(1, 4)))
    dtype = [np.float32, np.float16, np.float64, ml_dtypes.bfloat16][seed % 4]
    weight = rng.normal(rng.normal(), 1, shape).astype(dtype)
    result = onnxq.quantize(
        weight,
        axis=int(rng.integers(-len(shape), len(shape))),
        bits=int(rng.choice([4, 8])),
        block_size=BLOCK_SIZES[seed % 7],
        symmetric=bool(rng.integers(2)),
        packed=bool(rng.integers(2)),
        method="rtn",
    )
    restored = result.dequantize()
    assert restored.shape == shape
    assert np.abs(restored - weight.astype(np.float32)).max() <= 0.65 * float(result.scales.max())


def test_chunks_and_threads_do_not_change_the_result():
    weight = random_weight(96, 9000)
    whole, part = onnxq.quantize(weight), onnxq.quantize(weight[:, 8000:])
    np.testing.assert_array_equal(whole.dequantize()[:, 8000:], part.dequantize())


@pytest.mark.parametrize(
    ("array", "options", "message"),
    [
        ([1.0, np.nan], {}, "NaN or infinity"),
        ([1.0, -np.inf], {"block_size": "tensor"}, "NaN or infinity"),
        ([], {}, "cannot quantize"),
        ([1j], {}, "cannot quantize"),
        ([1.0], {"block_size": 24}, "block size must be"),
        ([1.0], {"bits": 7}, "bits must be"),
        ([1.0], {"method": "gptq"}, "method must be"),
        ([1.0], {"clip_percentile": float("nan")}, "clip percentile"),
        ([1.0], {"axis": 1}, "axis must be"),
    ],
)
def test_bad_input(array, options, message):
    with pytest.raises(InputError, match=message):
        onnxq.quantize(array, **options)

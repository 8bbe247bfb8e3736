"""The TurboMind operations against their formulas, written here one nibble at a time."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

from onnxq import InputError, layouts

NIBBLE_OF_ELEMENT = [0, 4, 1, 5, 2, 6, 3, 7]
HALF_TYPES = [np.float16, ml_dtypes.bfloat16]


def random_words(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 2**32, shape, np.uint32)


def element(word, index):
    return (int(word) >> 4 * NIBBLE_OF_ELEMENT[index % 8]) & 15


def columns(words):
    return np.array([[element(row[n // 8], n) for n in range(8 * len(row))] for row in words])


def fragments_by_formula(codes):
    words = np.zeros((codes.shape[0] // 32, codes.shape[1] // 32, 32, 4), np.uint32)
    for kt, nt, lane, w, j in np.ndindex(*words.shape, 8):
        k = 32 * kt + 16 * (w // 2) + 8 * (j // 2 % 2) + 2 * (lane % 4) + j // 4
        n = 32 * nt + 16 * (w % 2) + 8 * (j % 2) + lane // 4
        words[kt, nt, lane, w] |= int(codes[k, n]) << 4 * j
    return words


@pytest.mark.parametrize(("k", "n"), [(32, 32), (64, 96), (96, 32)])
def test_both_reformats_follow_the_formula(k, n):
    along_n, along_k = random_words(k, n // 8), random_words(k // 8, n)
    for actual, codes in (
        (layouts.reformat_s4_k_m8(along_n), columns(along_n)),
        (layouts.reformat_s4_k8_m(along_k), columns(along_k.T).T),
    ):
        np.testing.assert_array_equal(actual, fragments_by_formula(codes), strict=True)
        np.testing.assert_array_equal(layouts.unpack_fragments(actual), codes)


def test_signed_words_stay_signed():
    words = random_words(32, 4)
    expected = layouts.reformat_s4_k_m8(words).view(np.int32)
    actual = layouts.reformat_s4_k_m8(words.view(np.int32))
    np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize(
    ("dtype", "bias_bits", "shift"), [(np.float16, 0x5400, 4), (ml_dtypes.bfloat16, 0x4300, 0)]
)
def test_converted_pairs_undo_the_mantissa_trick(dtype, bias_bits, shift):
    qweight, qzeros = random_words(64, 4), random_words(2, 4, seed=1)
    scales = np.random.default_rng(2).normal(size=(2, 32)).astype(dtype)
    fragments, pairs = layouts.convert_s4_k_m8(qweight, scales, qzeros)

    np.testing.assert_array_equal(fragments, fragments_by_formula(columns(qweight)))
    assert pairs[..., 1].tobytes() == scales.tobytes()
    biased = (bias_bits | columns(qweight) << shift).astype(np.uint16).view(dtype)
    difference = biased - pairs[..., 0].repeat(32, axis=0)
    expected = columns(qweight) - columns(qzeros).repeat(32, axis=0)
    np.testing.assert_array_equal(difference.astype(np.float32), expected)


@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_dequantize_gives_logical_order(dtype):
    words = random_words(3, 5)
    values = layouts.dequantize_s4(words, dtype)
    assert values.dtype == dtype
    np.testing.assert_array_equal(values.astype(np.float32), columns(words))
    assert layouts.dequantize_s4(np.uint32([0x75316420])).tolist() == list(range(8))


def qk_order(width, head_size):
    heads, half = range(0, width, head_size), head_size // 2
    return [head + i + offset for head in heads for i in range(half) for offset in (0, half)]


@pytest.mark.parametrize("head_size", [2, 6, 16, 48])
def test_qk_transpose_follows_the_formula(head_size):
    words = random_words(5, 12)
    moved = layouts.transpose_qk_s4_k_m8_hf(words, head_size)
    np.testing.assert_array_equal(columns(moved), columns(words)[:, qk_order(96, head_size)])


def test_fusion_follows_the_formula():
    gate, up = random_words(5, 3), random_words(5, 3, seed=1)
    fused = columns(layouts.fuse_w1_w3_s4_k_m8(gate, up))
    np.testing.assert_array_equal(fused[:, 0::2], columns(gate))
    np.testing.assert_array_equal(fused[:, 1::2], columns(up))


def random_linear(seed, k=32, n=32):
    rng = np.random.default_rng(seed)
    scales, bias = rng.uniform(0.01, 0.05, (2, n)), rng.normal(size=n)
    return random_words(k, n // 8, seed=seed), random_words(2, n // 8, seed=seed + 9), scales, bias


def apply_linear(x, qweight, qzeros, scales, bias):
    codes, zeros = (layouts.dequantize_s4(words).astype(float) for words in (qweight, qzeros))
    block = len(codes) // len(scales)
    return x @ ((codes - zeros.repeat(block, 0)) * scales.repeat(block, 0)) + bias


def attention_scores(x, q, k, head_size, interleaved):
    half = head_size // 2
    turn = np.exp(1j * np.arange(len(x))[:, None, None] * 100.0 ** (-np.arange(half) / half))
    real, imaginary = (np.s_[0::2], np.s_[1::2]) if interleaved else (np.s_[:half], np.s_[half:])

    def rotated(linear):
        heads = apply_linear(x, *linear).reshape(len(x), -1, head_size)
        return (heads[..., real] + 1j * heads[..., imaginary]) * turn

    return np.einsum("shd,thd->hst", rotated(q), rotated(k).conj()).real


def test_qk_transpose_leaves_attention_unchanged_under_interleaved_rope():
    x, head_size = np.random.default_rng(0).normal(size=(7, 32)), 16
    q, k, order = random_linear(1), random_linear(2), qk_order(32, 16)

    def moved(qweight, qzeros, scales, bias):
        words = [layouts.transpose_qk_s4_k_m8_hf(w, head_size) for w in (qweight, qzeros)]
        return *words, scales[:, order], bias[order]

    expected = attention_scores(x, q, k, head_size, interleaved=False)
    actual = attention_scores(x, moved(*q), moved(*k), head_size, interleaved=True)
    np.testing.assert_allclose(actual, expected, atol=1e-9, equal_nan=False)
    wrong_rope = attention_scores(x, moved(*q), moved(*k), head_size, interleaved=False)
    assert np.abs(wrong_rope - expected).max() > 1


def test_interleaved_gate_and_up_give_the_same_mlp():
    x = np.random.default_rng(0).normal(size=(7, 32))
    gate, up = random_linear(1), random_linear(2)
    words = [layouts.fuse_w1_w3_s4_k_m8(gate[i], up[i]) for i in (0, 1)]
    floats = [np.stack([gate[i], up[i]], -1).reshape(*gate[i].shape[:-1], -1) for i in (2, 3)]

    def gated(g, u):
        return g / (1 + np.exp(-g)) * u

    fused = apply_linear(x, *words, *floats)
    expected = gated(apply_linear(x, *gate), apply_linear(x, *up))
    np.testing.assert_allclose(gated(fused[:, 0::2], fused[:, 1::2]), expected, equal_nan=False)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("reformat_s4_k_m8", [random_words(48, 4)], "K must be a multiple of 32"),
        ("reformat_s4_k8_m", [random_words(4, 40)], "N must be a multiple of 32"),
        ("reformat_s4_k_m8", [np.zeros((32, 4), np.int64)], "int32 or uint32"),
        ("transpose_qk_s4_k_m8_hf", [random_words(2, 4), 5], "even"),
        ("transpose_qk_s4_k_m8_hf", [random_words(2, 4), 12], "multiple of 12"),
        ("fuse_w1_w3_s4_k_m8", [random_words(2, 4), random_words(2, 5)], "up must have shape"),
        ("dequantize_s4", [random_words(2), np.float32], "float16 or bfloat16"),
        ("unpack_fragments", [random_words(32, 4)], "fragments must have shape"),
    ],
)
def test_bad_input_is_refused(name, arguments, message):
    with pytest.raises(InputError, match=message):
        getattr(layouts, name)(*arguments)


def test_layouts_need_no_onnx():
    code = "import sys, onnxq.layouts; sys.exit('onnx' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0

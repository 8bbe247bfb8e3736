import ml_dtypes
import numpy as np
import pytest

from onnxq import InputError, layouts

PAIRS = {
    "awq": ({}, {}),
    "gptq": ({"version": 1}, {"version": 1}),
    "gptq v2": ({"version": 2}, {"version": 2}),
    "compressed_tensors": ({}, {}),
    "matmul_nbits": ({"block_size": 16}, None),
}


def random_weight(n, k, seed=0, dtype=np.float16):
    rng, blocks = np.random.default_rng(seed), -(-k // 16)
    return layouts.Unpacked(
        rng.integers(0, 16, (n, k), np.uint8),
        rng.normal(size=(n, blocks)).astype(dtype),
        rng.integers(0, 16, (n, blocks), np.uint8),
    )


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("name", PAIRS)
def test_unpack_undoes_pack(name, symmetric):
    layout, (pack_options, unpack_options) = name.split()[0], PAIRS[name]
    for seed in range(12):
        n, k = map(int, np.random.default_rng(seed).integers(1, 50, 2))
        n, k = (8 * n if layout in ("awq", "gptq") else n), (8 * k if layout == "gptq" else k)
        weight = random_weight(n, k, seed, [np.float16, ml_dtypes.bfloat16, np.float32][seed % 3])
        if symmetric:
            weight.zeros[:] = 8
        tensors = getattr(layouts, f"pack_{layout}")(*weight[: 3 - symmetric], **pack_options)
        options = {"k": k} if unpack_options is None else unpack_options
        unpacked = getattr(layouts, f"unpack_{layout}")(**tensors, **options)
        for actual, expected in zip(unpacked, weight, strict=True):
            np.testing.assert_array_equal(actual, expected, strict=True)


def test_known_words():
    ramp = np.arange(8, dtype=np.uint8)
    codes, scales, zeros = ramp[:, None] + ramp, np.ones((8, 1), np.float16), ramp[:, None]

    def first_words(tensors, *names):
        return [int(tensors[name].view(np.uint32)[0, 0]) for name in names]

    awq = layouts.pack_awq(codes, scales, zeros)
    assert first_words(awq, "qweight", "qzeros") == [0x75316420, 0x75316420]
    for version, qzeros in ((1, 0x6543210F), (2, 0x76543210)):
        gptq = layouts.pack_gptq(codes, scales, zeros, version=version)
        assert first_words(gptq, "qweight", "qzeros") == [0x76543210, qzeros]
    tensors = layouts.pack_compressed_tensors(codes, scales, zeros)
    assert first_words(tensors, "weight_packed", "weight_zero_point") == [0x76543210] * 2


@pytest.mark.parametrize(("n", "k"), [(5, 48), (3, 40)])
def test_onnx_runtime_reads_matmul_nbits(n, k):
    import onnxruntime
    from onnx import helper, numpy_helper

    codes, scales, zeros = random_weight(n, k, dtype=np.float32)
    tensors = layouts.pack_matmul_nbits(codes, scales, zeros, block_size=16)
    node = helper.make_node(
        "MatMulNBits", ["x", *tensors], ["y"], domain="com.microsoft", K=k, N=n, block_size=16
    )
    graph = helper.make_graph(
        [node],
        "one",
        [helper.make_tensor_value_info("x", 1, [k, k])],
        [helper.make_tensor_value_info("y", 1, [k, n])],
        [numpy_helper.from_array(array, name) for name, array in tensors.items()],
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=8)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    (actual,) = session.run(None, {"x": np.eye(k, dtype=np.float32)})

    block = np.arange(k) // 16
    expected = (codes.astype(np.float32) - zeros[:, block]) * scales[:, block]
    np.testing.assert_allclose(actual.T, expected, atol=1e-5, equal_nan=False)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda w: layouts.pack_awq(w.codes + 16, w.scales), "codes must lie in 0..15"),
        (lambda w: layouts.pack_awq(w.codes.astype(int) - 8, w.scales), "codes must lie in"),
        (lambda w: layouts.pack_awq(w.codes / 2, w.scales), "array of integers"),
        (lambda w: layouts.pack_awq(w.codes[:4], w.scales[:4]), "N must be a multiple of 8"),
        (lambda w: layouts.pack_awq(w.codes, w.scales.T), "scales for 2"),
        (lambda w: layouts.pack_gptq(*w, version=3), "version"),
        (lambda w: layouts.pack_gptq(w.codes, w.scales, w.zeros[:, :1]), "pair up"),
        (lambda w: layouts.pack_matmul_nbits(*w, block_size=24), "power of two"),
        (lambda w: layouts.pack_matmul_nbits(*w, block_size=32), "scales must have shape"),
        (lambda w: layouts.pack_nibbles(w.codes, order=[0] * 8), "permutation"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(InputError, match=message):
        call(random_weight(8, 32))

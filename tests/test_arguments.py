"""The public functions name a wrong argument, and take NumPy's scalars."""

import inspect
import pickle

import numpy as np
import pytest

import onnxq
from tests import graphs

FUNCTIONS = [name for name in onnxq.__all__ if name.islower()]
MODEL, FEEDS = graphs.linear()
REQUIRED = {
    "bench": [MODEL],
    "compare": [MODEL, MODEL],
    "export": ["source", "output"],
    "generate": ["model", "prompt"],
    "generate_many": ["model"],
    "quantize": [np.ones((4, 4))],
    "rewrite": [MODEL],
    "sentence_transformer": ["model"],
    "session": [MODEL],
    "sites": [MODEL],
}


def optional_arguments():
    for name in FUNCTIONS:
        for parameter in inspect.signature(getattr(onnxq, name)).parameters.values():
            if parameter.default is not parameter.empty and parameter.name != "example_inputs":
                yield name, parameter.name


@pytest.mark.parametrize(("function", "argument"), list(optional_arguments()))
def test_every_option_refuses_a_wrong_type_by_name(function, argument):
    with pytest.raises(onnxq.InputError, match=f"'{argument}' must be"):
        getattr(onnxq, function)(*REQUIRED[function], **{argument: object()})


@pytest.mark.parametrize("wrong", [None, 5, {"output": "model.onnx"}, [5]], ids=str)
@pytest.mark.parametrize(
    "function", ["bench", "compare", "generate", "rewrite", "session", "sites"]
)
def test_a_model_of_the_wrong_type(function, wrong):
    with pytest.raises(onnxq.InputError, match=r"must be|expected a path"):
        getattr(onnxq, function)(wrong, *REQUIRED[function][1:])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: onnxq.sites(MODEL, [5]), r"'sites' must be str or a list of str; got list \[5\]"),
        (lambda: onnxq.rewrite(MODEL, sites=[5]), "'sites' must hold only strings"),
        (lambda: onnxq.rewrite(MODEL, bits="8"), "'bits' must be of type int"),
        (lambda: onnxq.quantize([[1.0], [1.0, 2.0]]), "'array' cannot be read"),
        (lambda: onnxq.quantize("weights"), "cannot quantize"),
        (lambda: onnxq.QuantizedWeight([[1]], np.ones((1, 1)), None, 4, 16, 1), "'codes' must be"),
    ],
)
def test_messages(call, message):
    with pytest.raises(onnxq.InputError, match=message):
        call()


def test_numpy_scalars_count_as_pythons():
    plain = {"bits": 8, "block_size": 16, "symmetric": False, "clip_percentile": 99.5}
    from_numpy = {name: np.array(value)[()] for name, value in plain.items()}
    assert onnxq.rewrite(MODEL, **from_numpy).model == onnxq.rewrite(MODEL, **plain).model
    assert type(onnxq.quantize(graphs.normal(32, 4), **from_numpy).bits) is int
    assert onnxq.session(MODEL, threads=np.int64(1)).run(None, FEEDS)[0].shape == (3, 48)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_public_function_can_go_to_another_process(name):
    assert pickle.loads(pickle.dumps(getattr(onnxq, name))) is getattr(onnxq, name)

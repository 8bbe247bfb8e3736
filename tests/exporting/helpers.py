"""Exports that several tests share, and a comparison that uses none of the exporter's code."""

import functools
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import transformers

import onnxq
from tests.hub_models import FAMILIES, VOCABULARY, randomize, save_tiny_model


class Exported(NamedTuple):
    source: Path
    model: torch.nn.Module
    result: dict


@functools.cache
def _scratch():
    return tempfile.TemporaryDirectory()


def exported(family, dtype="float32", cache=True):
    return _exported(family, dtype, cache)  # one cache entry, however the arguments are spelled


@functools.cache
def _exported(family, dtype, cache):
    """Only the float32 Llama has two blocks: tracing takes a second or so for each."""
    folder = Path(tempfile.mkdtemp(dir=_scratch().name))
    layers = 2 if (family, dtype, cache) == ("llama", "float32", True) else 1
    model = save_tiny_model(folder / "source", family, num_hidden_layers=layers)
    result = onnxq.export(folder / "source", folder / "onnx", dtype=dtype, cache=cache)
    return Exported(folder / "source", model, result)


def tiny_decoder(model_type, **settings):
    """Any family, in the tiny Llama's sizes, with one block unless `settings` say otherwise."""
    sizes = FAMILIES["llama"][2] | {"num_hidden_layers": 1, "head_dim": 16}
    config = transformers.AutoConfig.for_model(model_type, **sizes | settings)
    torch.manual_seed(0)
    return randomize(transformers.AutoModelForCausalLM.from_config(config))


def assert_close(actual, expected, dtype, tolerance=None):
    tolerance = tolerance or {"float32": 1e-4, "float16": 2e-2}[dtype]
    tolerance *= float(expected.abs().max())
    assert actual.dtype == dtype
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=False)


@torch.no_grad()
def assert_same_logits(session, model, dtype, tolerance=None):
    """A left-padded batch, then cached steps, against each row run alone in float32 torch."""
    ids = np.random.default_rng(0).integers(0, VOCABULARY, (4, 15))
    pads = np.array([0, 1, 6, 11])
    mask = (np.arange(15) >= pads[:, None]).astype(np.int64)
    positions = np.maximum(np.arange(15) - pads[:, None], 0)
    pasts = [port for port in session.get_inputs() if port.name.startswith("past_key_values.")]
    cache = {port.name: np.zeros((4, port.shape[1], 0, port.shape[3]), dtype) for port in pasts}

    logits, steps = [], [(0, 12), (12, 13), (13, 15)] if cache else [(0, 15)]
    for start, end in steps:
        feeds = {
            "input_ids": ids[:, start:end],
            "attention_mask": mask[:, :end],
            "position_ids": positions[:, start:end],
        }
        presents = [name.replace("past_key_values", "present") for name in cache]
        step, *tensors = session.run(["logits", *presents], feeds | cache)
        logits.append(step)
        cache = dict(zip(cache, tensors, strict=True))
    for row, pad in enumerate(pads):
        expected = model(torch.from_numpy(ids[None, row, pad:])).logits[0]
        assert_close(np.concatenate(logits, axis=1)[row, pad:], expected, dtype, tolerance)

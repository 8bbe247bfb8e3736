"""The cases of ExpertMatMul. Each is judged as a plain product for every expert that is chosen."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from random import Random
from typing import Any

import numpy as np

from onnxq.diagnosis.case import Case, Inputs, some
from onnxq.diagnosis.elements import DTYPES, ONNX_TYPES, ROUNDOFF, representable
from onnxq.diagnosis.tolerance import SMALLEST_FLOAT16, Comparison
from onnxq.quant.format import BLOCK_SIZES
from onnxq.quant.packing import KERNEL_BITS
from onnxq.running import binding

_GRIDS = ("codes", "scales", "zeros")

# Gives something of the shape of a plain product's output.
OfProduct = Callable[[Case, dict[str, Any]], np.ndarray]


@dataclass(frozen=True)
class ExpertCase(Case):
    """Its shape is that of `chosen`."""

    def output_shapes(self) -> list[tuple[int, ...]]:
        n = self.attributes["N"] // (2 if "gate" in self.attributes else 1)
        return [(*self.shape[: -1 if "weights" in self.traits else None], n)]

    def product(self, rows: tuple[int, ...], n: int, dtype: str) -> Case:
        attributes = {name: v for name, v in self.attributes.items() if name != "experts"}
        return Case("QuantMatMul", dtype, rows, attributes | {"N": n}, self.traits)

    def _draw(self, rng: np.random.Generator) -> Inputs:
        count, n = self.attributes["experts"], self.attributes["N"]
        rows = self.shape if "per_choice" in self.traits else self.shape[:-1]
        stacked = self.product(rows, count * n, self.dtype)._draw(rng)
        chosen = rng.integers(0, count, self.shape)
        if "crowded" in self.traits:
            chosen[rng.random(self.shape) < 0.9] = count - 1
        if "bad_index" in self.traits:
            chosen.flat[:3] = count, -1, 2**32
        assert stacked["scales"] is not None
        stacked["scales"].reshape(count, -1)[~np.isin(np.arange(count), chosen)] = np.nan  # unread
        return {
            "A": stacked["A"],
            "chosen": chosen,
            **{name: stacked[name] for name in _GRIDS},
            "bias": None if stacked["bias"] is None else stacked["bias"].reshape(count, n),
            "weights": rng.normal(size=self.shape) if "weights" in self.traits else None,
        }


def _by_choice(case: ExpertCase, inputs: dict[str, Any], of_product: OfProduct) -> np.ndarray:
    """A row for each choice, which is NaN if that is out of range."""
    n, k, chosen = case.attributes["N"], case.attributes["K"], inputs["chosen"]
    a = inputs["A"] if "per_choice" in case.traits else inputs["A"][..., None, :]
    a = np.broadcast_to(a, (*chosen.shape, k))
    result = np.full((*chosen.shape, case.output_shapes()[0][-1]), np.nan)
    for expert in np.intersect1d(chosen, np.arange(case.attributes["experts"])):
        own: dict[str, Any] = dict.fromkeys((*_GRIDS, "bias", "residual", "gain", "shift"))
        own |= {g: inputs[g][expert * n :][:n] for g in _GRIDS if inputs[g] is not None}
        own["A"] = a[chosen == expert]
        if inputs["bias"] is not None:
            own["bias"] = inputs["bias"][expert]
        result[chosen == expert] = of_product(case.product((len(own["A"]),), n, "float32"), own)
    return result


def _summed(rows: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    return rows if weights is None else (rows * weights[..., None]).sum(-2)


def expected(case: ExpertCase, inputs: dict[str, Any], product: OfProduct) -> np.ndarray:
    return representable(_summed(_by_choice(case, inputs, product), inputs["weights"]), case.dtype)


def comparison(
    case: ExpertCase,
    inputs: dict[str, Any],
    got: np.ndarray,
    wanted: np.ndarray,
    product: OfProduct,
    tolerance: OfProduct,
) -> Comparison:
    """Each product may be rounded to T, and then their sum is."""
    roundoff, floor = 2 * ROUNDOFF[case.dtype], SMALLEST_FLOAT16 * (case.dtype == "float16")
    each = _by_choice(case, inputs, tolerance) + floor
    each += roundoff * np.abs(_by_choice(case, inputs, product))
    weights = None if inputs["weights"] is None else np.abs(inputs["weights"])
    allowed = _summed(each, weights) + (0 if weights is None else roundoff * np.abs(wanted) + floor)
    return Comparison("values", got, wanted, allowed)


def describe(
    case: ExpertCase, weight: binding.Weight, addresses: dict[str, int], output: int
) -> binding.Op:
    return binding.ExpertMatMul(
        weight,
        *map(addresses.get, ("A", "chosen", "bias", "weights")),
        output,
        tokens=math.prod(case.shape[:-1]),
        choices=case.shape[-1],
        experts=case.attributes["experts"],
        per_choice="per_choice" in case.traits,
        type=ONNX_TYPES[case.dtype],
        compute=binding.COMPUTES.index(case.attributes["compute"]),
        gate=binding.GATES.index(case.attributes.get("gate", "")),
    )


def expert_case(
    draw: Random, shape: tuple[int, ...], experts: int, k: int, n: int, *traits: str, **fixed: Any
) -> ExpertCase:
    """Its options are drawn, but for those in `fixed`."""
    drawn: dict[str, tuple[Any, ...]] = {
        "bits": (4, 4, *KERNEL_BITS),
        "block_size": BLOCK_SIZES,
        "compute": ("int8", "float"),
        "dtype": DTYPES,
        "epilogue": ("", "weights", draw.choice(("silu", "gelu", "gelu_tanh"))),
    }
    options = {name: draw.choice(values) for name, values in drawn.items()} | fixed
    dtype, epilogue = options.pop("dtype"), options.pop("epilogue")
    attributes = {"experts": experts, "K": k, "N": n, **options}
    extras = [*some(draw, "zeros", "scales32", "bias", "per_choice"), *traits]
    if epilogue == "weights":
        extras.append(epilogue)
    elif epilogue:
        attributes |= {"N": n + n % 2, "gate": epilogue}
    return ExpertCase("ExpertMatMul", dtype, shape, attributes, tuple(dict.fromkeys(extras)))


def expert_cases(draw: Random) -> Iterator[ExpertCase]:
    # A layer's two nodes, in decode, a small batch and prefill.
    for shape, dtype in itertools.product(((1, 4), (3, 2), (2, 20, 2)), DTYPES):
        yield expert_case(draw, shape, 8, 256, 128, dtype=dtype, epilogue="silu", bits=4)
        yield expert_case(draw, shape, 8, 128, 64, "per_choice", dtype=dtype, epilogue="weights")
    for bits in KERNEL_BITS:
        yield expert_case(draw, (1, 2), 3, 128, 64, bits=bits)
        yield expert_case(draw, (9, 3), 5, 77, 37, "misaligned", "outliers", bits=bits)
    yield expert_case(draw, (1, 2), 2, 2048, 600, epilogue="silu")  # an expert in several tasks
    yield expert_case(draw, (12, 2), 2, 32, 1100, epilogue="weights")
    yield expert_case(draw, (170, 2), 3, 64, 32, "crowded")
    yield expert_case(draw, (40, 8), 300, 32, 16)
    yield expert_case(draw, (50,), 4, 64, 32, "per_choice", epilogue="")
    yield expert_case(draw, (1, 1), 1, 1, 1)
    yield expert_case(draw, (0, 2), 4, 32, 16)
    yield expert_case(draw, (4, 2), 4, 64, 32, "nan", "infinity", epilogue="weights")
    for epilogue in ("", "weights"):
        yield expert_case(draw, (4, 2), 4, 64, 32, "bad_index", epilogue=epilogue)

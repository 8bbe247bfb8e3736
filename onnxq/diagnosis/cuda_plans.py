"""Plans: the ways in which the CUDA kernels can launch a MatMul, and checks of each.

A plan is a line of text: a kernel, then its tokens, features, splits, warps, stages and stages of
tokens. Which ones the planner chooses depends on the card.
"""

import itertools
import math
import os
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p
from typing import Any, NamedTuple

from onnxq.diagnosis import oracle
from onnxq.diagnosis.case import Case
from onnxq.diagnosis.checking import Judge, verify
from onnxq.diagnosis.cuda_cases import matmul
from onnxq.diagnosis.elements import ONNX_TYPES
from onnxq.diagnosis.harness import Buffers, Memory, run_case
from onnxq.errors import CheckFailed
from onnxq.quant.packing import COMMON_BITS, KERNEL_BITS
from onnxq.running.binding import Library, QuantMatMul, Weight

# The sizes that the planner is asked about: from a small model's layers to a large one's head.
_SIDES = (256, 512, 768, 1024, 1536, 2048, 3072, 4096, 6144, 8192, 14336, 16384, 28672)
_VOCABULARY = 128256
_MOST_WEIGHTS = 1 << 30
_ROWS = (1, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024, 2048)
_ALIGNED = 4096  # any address will do, since planning reads no memory
# Between them and the widths, these reach all that is compiled: block size, scales and A's type.
_COMPILED_FORMATS = (
    (32, "float16", "float16"),
    (128, "float16", "float16"),
    (16, "float16", "float16"),
    (32, "float32", "float16"),
    (16, "float32", "float16"),
    (32, "float16", "bfloat16"),
    (16, "float16", "bfloat16"),
    (32, "float16", "float32"),
)


class Format(NamedTuple):
    bits: int = 4
    block_size: int = 32
    scales: str = "float16"
    dtype: str = "float16"


class Plan(NamedTuple):
    kernel: str
    tokens: int
    features: int
    splits: int
    warps: int
    stages: int
    token_stages: int

    def __str__(self) -> str:
        return " ".join(map(str, self))


def list_plans(library: Library, op: QuantMatMul) -> list[Plan]:
    """The plan that the library chooses, and then the others that are worth timing."""
    lines = c_char_p()
    library.call("onnxq_cuda_plans", byref(op), byref(lines))
    rows = map(str.split, (lines.value or b"").decode().splitlines())
    return [Plan(kernel, *map(int, sizes)) for kernel, *sizes in rows]


def plans_for_shape(library: Library, m: int, k: int, n: int, **options: Any) -> list[Plan]:
    """`options` are the fields of a Format."""
    bits, block_size, scales, dtype = Format(**options)
    weight = Weight(_ALIGNED, _ALIGNED, _ALIGNED, n, k, bits, block_size, ONNX_TYPES[scales])
    op = QuantMatMul(weight, _ALIGNED, outputs=(_ALIGNED,), widths=(n,), m=m)
    op.type = ONNX_TYPES[dtype]
    return list_plans(library, op)


@contextmanager
def forced_plan(plan: Plan) -> Iterator[None]:
    """Every MatMul in this process takes that plan meanwhile."""
    os.environ["ONNXQ_CUDA_PLAN"] = str(plan)
    try:
        yield
    finally:
        del os.environ["ONNXQ_CUDA_PLAN"]


def layer_plans(library: Library) -> list[tuple[Plan, Case]]:
    """Each plan that the planner chooses on this card in the usual formats, with a case for it."""
    found: dict[Hashable, tuple[Plan, Case]] = {}
    for bits, k, n, m in itertools.product(COMMON_BITS, _SIDES, (*_SIDES, _VOCABULARY), _ROWS):
        if k * n > _MOST_WEIGHTS:
            continue
        plan = plans_for_shape(library, m, k, n, bits=bits)[0]
        if (kind := (bits, without_row_count(plan))) not in found:
            found[kind] = plan, _small_case(plan, m, k, Format(bits))
    return list(found.values())


def format_plans(library: Library) -> list[tuple[Plan, Case]]:
    """A plan and a case for each compiled form of each kernel that this card can run."""
    found: dict[Hashable, tuple[Plan, Case]] = {}
    formats = [Format(bits, *rest) for bits in KERNEL_BITS for rest in _COMPILED_FORMATS]
    lengths = (256, 264, 1024)  # too ragged for tensor cores; and a word of zero points at 128
    for form, k, m in itertools.product(formats, lengths, (1, 4, 16, 32, 256)):
        for plan in plans_for_shape(library, m, k, 4096, **form._asdict()):
            if (kind := (form, compiled_form(plan))) not in found:
                found[kind] = plan, _small_case(plan, m, k, form)
    return list(found.values())


def _small_case(plan: Plan, m: int, k: int, form: Format) -> Case:
    """A plan depends on K, but holds for any M and N. So two tiles each way are enough."""
    n = 16 * math.ceil(plan.features / 8)  # in whole chunks of scales and of zero points
    traits = ["zeros", "constant"] + ["scales32"] * (form.scales == "float32")
    options: dict[str, Any] = {
        "bits": form.bits,
        "block_size": form.block_size,
        "dtype": form.dtype,
    }
    return matmul(min(m, plan.tokens + 3), k, n, *traits, **options)


def compiled_form(plan: Plan) -> Hashable:
    """In one format, plans that agree in this run the same machine code."""
    return plan.kernel, plan.features if plan.kernel == "folded-gemv" else plan.tokens


def without_row_count(plan: Plan) -> Plan:
    """The row GEMV's features are just N over the card's size, and select no other code."""
    return plan._replace(features=0) if plan.kernel == "row-gemv" else plan


def check_plans(
    library: Library, case: Case, memory: Memory, plans: list[Plan], judge: Judge = oracle.outputs
) -> None:
    """Raise CheckFailed, with the plan, unless the case is right in each of them."""
    right = set()  # many plans add in the same order, and judging is slower than they are
    for plan in plans:
        try:
            with forced_plan(plan):
                outputs = run_case(library, case, memory)
            if (bits := b"".join(output.tobytes() for output in outputs)) not in right:
                verify(case, outputs, device="cuda", judge=judge)
                right.add(bits)
        except CheckFailed as error:
            raise CheckFailed(f"plan {plan}: {error}") from error


def check_every_plan(
    library: Library,
    case: Case,
    memory: Memory,
    *,
    judge: Judge = oracle.outputs,
    starting: str = "",
) -> None:
    """The case's own plans; or only those whose text starts so, of which there must be some."""
    with Buffers(case, memory) as buffers:
        assert isinstance(buffers.op, QuantMatMul)
        plans = [plan for plan in list_plans(library, buffers.op) if str(plan).startswith(starting)]
    assert plans, f"{case.name} has no plan that starts with '{starting}'"
    check_plans(library, case, memory, plans, judge)

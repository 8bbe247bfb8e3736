"""The float model's outputs, which are computed once, and how far a candidate is from them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnxq.comparison.figures import Figures
from onnxq.errors import InputError, require
from onnxq.model.bundle import EMBED, ENCODER, VISION, Bundle
from onnxq.model.interface import Interface, Sample, real_rows
from onnxq.model.task import find_task
from onnxq.model.vision_language import answer_rows
from onnxq.rewriter.check import Unchecked
from onnxq.rewriter.check.floors import ENCODER_DECODER, VISION_LANGUAGE, find_kind
from onnxq.rewriter.check.inputs import (
    Inputs,
    made_up_answers,
    made_up_inputs,
    own_inputs,
    reads_text,
)
from onnxq.rewriter.settings import Settings
from onnxq.running.probing.bundle_runner import BundleRunner, Step
from onnxq.running.probing.graph_runner import FAILURE, numeric_results
from onnxq.running.probing.pieces import Values

# Of made-up texts. Only a failed run reveals that a model has fewer positions.
_LENGTHS = (320, 128, 32, 8)
_KL_A_SQUARED_ERROR = 4  # puts KL on the scale of a relative error: 0.25 in one is 0.25 in both


@dataclass(frozen=True)
class Measurement:
    figures: dict[str, Any] = field(default_factory=dict)  # compare's
    fault: str | None = None  # why there are none, to follow "the rewritten model"
    changes_shape: bool = False  # whether that is the fault

    @property
    def error(self) -> float:
        """One figure for every kind of model, in which 1 is as large as the output itself."""
        if self.fault:
            return math.inf
        from_kl = math.sqrt((self.figures["kl"] or 0) / _KL_A_SQUARED_ERROR)
        return max(self.figures["relative_error"], from_kl)

    @property
    def trouble(self) -> str:
        """What is wrong, to follow "the model"."""
        if self.fault:
            return self.fault
        kl = "" if self.figures["kl"] is None else f", and KL {self.figures['kl']:.3g}"
        return f"is far off (a relative error of {self.figures['relative_error']:.3g}{kl})"


class Reference:
    """Raises Unchecked if the float model cannot be run."""

    def __init__(self, bundle: Bundle, settings: Settings) -> None:
        graph = bundle.entry.proto.graph
        try:
            require("onnxruntime", "cpu")
        except InputError:
            raise Unchecked("ONNX Runtime is not installed (onnxq's 'cpu' extra has it)") from None
        if settings.cache == "int8" and bundle.is_single and not Interface(graph).state:
            raise Unchecked("an int8 KV cache can be fed only to a model that reads tokens")
        self.bundle, self._ranks = bundle, bool(settings.limits)  # ranking is slow
        try:
            self._run_float(BundleRunner(bundle), settings)
        except InputError as error:
            raise Unchecked(str(error)) from error
        except MemoryError:
            raise Unchecked("there is too little memory to run the float model") from None
        first = next(self._expected(), None)
        # Prompts of text alone would say nothing of a vision encoder.
        is_blind = bundle.is_vision_language and not self.samples_of(VISION)
        if first is None or is_blind:
            failures = (values.get(FAILURE) for step in self._steps for values in step.outputs)
            cause = next(filter(None, failures), "it gives NaN, or no numbers")
            raise Unchecked(f"the float model fails on {self.inputs.what}: {cause}")
        place, _, sample, outputs = first
        self._interface, self.task, self.kind = self._steps[place].interface, None, ENCODER_DECODER
        if bundle.is_single:
            places = filter(None, [bundle.entry.path])
            self.task = self.inputs.task
            if not reads_text(self._interface):
                self.task = find_task(self._interface, sample, outputs, places=places)
        if bundle.is_vision_language:
            self.kind = VISION_LANGUAGE
        elif bundle.is_single or not self._interface.logits_name(outputs):
            self.kind = find_kind(self._interface, self.task, outputs)

    def _run_float(self, runner: BundleRunner, settings: Settings) -> None:
        bundle = self.bundle

        def run(inputs: Inputs) -> bool:
            self.inputs, self._answers = inputs, made_up_answers(bundle, settings, inputs.samples)
            self._steps = runner.run(inputs.samples, self._answers)
            return FAILURE not in self._steps[0].outputs[0]

        if own := own_inputs(bundle, settings, runner.entry):
            run(own)
            return
        for length in _LENGTHS if bundle.is_single else _LENGTHS[1:]:
            has_run = run(made_up_inputs(bundle, settings, runner.entry, length))
            if has_run or not reads_text(runner.entry.interface):
                break

    def _expected(self) -> Iterator[tuple[int, int, Sample, dict[str, np.ndarray]]]:
        """The step, number, sample and outputs of each run that can be compared."""
        for place, step in enumerate(self._steps):
            for number, sample, values in step.runs():
                if step.role not in (ENCODER, EMBED, VISION) and FAILURE not in values:
                    outputs = self._compared(step.interface, values)
                    rows = (real_rows(answer_rows(a, sample), sample) for a in outputs.values())
                    if outputs and not any(np.isnan(each).any() for each in rows):
                        yield place, number, sample, outputs

    def _compared(self, interface: Interface, values: Values) -> dict[str, np.ndarray]:
        """Integers, such as the best class, count only if there is nothing else."""
        outputs = numeric_results(interface, values)
        if not self.bundle.is_single:  # a decoder's other results are its caches
            outputs = dict(list(outputs.items())[:1])
        return {
            name: array for name, array in outputs.items() if array.dtype.kind == "f"
        } or outputs

    def samples_of(self, role: str) -> list[Sample]:
        """What the graph with this role read, where it ran."""
        step = next((step for step in self._steps if step.role == role), self._steps[0])
        return [sample for _, sample, values in step.runs() if FAILURE not in values]

    def new_figures(self) -> Figures:
        return Figures(self._interface, self.task)

    @property
    def offered(self) -> list[str]:
        """The figures that a limit can hold."""
        figures, (_, _, sample, outputs) = self.new_figures(), next(self._expected())
        figures.add(sample, outputs, outputs)
        return figures.offered

    def measure(self, candidate: Bundle) -> Measurement:
        try:
            runner = BundleRunner(candidate)
            runner.check_loads()
            return self._judge(runner.run(self.inputs.samples, self._answers))
        except InputError as error:
            return Measurement(fault=f"fails: {error}")

    def _judge(self, steps: list[Step]) -> Measurement:
        figures = self.new_figures()
        for place, number, sample, expected in self._expected():
            values = _run_of(steps, place, number)
            if FAILURE in values:
                return Measurement(fault=f"fails: {values[FAILURE]}")
            for name, array in expected.items():
                if (shape := np.shape(values.get(name, ()))) != array.shape:
                    change = f"from {list(array.shape)} to {list(shape)}"
                    return Measurement({}, f"changes the shape of '{name}' {change}", True)
            figures.add(sample, expected, {name: values[name] for name in expected})
        result = figures.result(ranks=self._ranks)
        for name, own in result["outputs"].items():
            if not math.isfinite(own["max_error"]):
                return Measurement(fault=f"gives NaN or infinity in '{name}'")
        return Measurement(result)


def _run_of(steps: list[Step], place: int, number: int) -> Values:
    """A sample's outputs at a step; or if it did not get so far, its failure at an earlier one."""
    reached = next(step for step in reversed(steps[: place + 1]) if number in step.samples)
    return reached.outputs[list(reached.samples).index(number)]

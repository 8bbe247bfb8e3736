"""Write a draft that is sound and good enough, and say what it lost."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from onnxq.comparison.limits import LIMITS, Limits
from onnxq.comparison.measuring import measure
from onnxq.data.made_up.samples import BUILT_IN_TEXT
from onnxq.errors import CheckFailed, InputError, warn
from onnxq.rewriter.check.attempts import Draft
from onnxq.rewriter.check.floors import LANGUAGE_MODEL, shortfall
from onnxq.rewriter.check.integer_choices import integer_choices
from onnxq.rewriter.check.reference import Measurement, Reference
from onnxq.rewriter.plan import Plan
from onnxq.rewriter.settings import Settings
from onnxq.running.probing.graph_runner import GraphRunner
from onnxq.terminal import size_text

# An error above these is looked into. The second is for over 4 bits, and float Convs.
_SUSPECT, _SUSPECT_WHEN_WIDE = 0.25, 0.08
_RUINOUS = 0.5
# The share of a limit that is aimed at, since other inputs will lose a little more or less.
_MARGIN, _MADE_UP_MARGIN = 0.95, 0.75
_FIT_GAIN = 0.65  # about the share of the loss that the quick method leaves
# The quick method has too little text for a wider layer, and takes too long for more weights.
_WIDEST_FITTED, _MOST_FITTED = 8192, 1.5e9
_REPORTED = ("kl", "top1_agreement", "cosine", "pooled_cosine", "relative_error")


class Check:
    """Leaves the files to keep in `draft`. Raises CheckFailed if there are none, or Unchecked."""

    def __init__(self, draft: Draft, plans: Sequence[Plan]) -> None:
        self._draft = draft
        self._settings = plans[0].settings  # with the retreats so far, and before any widening
        self._limits = Limits(**self._settings.limits)
        self._reference = Reference(draft.planner.bundle, self._settings)
        self._retreats: list[str] = []
        if self._limits:
            self._check_limits_apply()
        self._integer_choices = integer_choices(plans)
        if self._integer_choices:
            plans = draft.planner.plans(self._integer_choices[0])
        draft.write(plans)
        self._measured = self._measure()

    def run(self) -> dict[str, Any]:
        """The summary's entry."""
        if any(self._attempt(settings) <= 1 for settings in self._integer_choices):
            return self._report(None)
        self._attempt(self._settings)
        jobs = [job for each in self._draft.emitted for job in each.plan.jobs]
        is_wide = jobs and all(job.format.bits > 4 and not job.integer for job in jobs)
        if self._measured.error > (_SUSPECT_WHEN_WIDE if is_wide else _SUSPECT):
            self._retreat()
        plain = None
        if self._limits or (self._settings.chooses_widths and self._shortfall() > 1):
            plain = self._measured.figures.get(self._reference.kind.figure)
            self._search()
            # What the widest formats still lose may be due to a fusion, or to int8 compute.
            if self._shortfall() > 1 and self._retreat() and self._shortfall() > 1:
                self._search()
        self._judge()
        return self._report(plain)

    @property
    def _judges_answers(self) -> bool:
        """A limit on an encoder-decoder is on its own answers to the user's data, as in compare."""
        reference = self._reference
        return (
            bool(self._limits and not reference.bundle.is_single)
            and not reference.inputs.is_made_up
        )

    def _check_limits_apply(self) -> None:
        inputs, offered = self._reference.inputs, self._reference.offered
        if not inputs.is_held_out:
            raise InputError(
                "a limit is judged on held-out data, and --calibration has none to spare"
            )
        if not self._reference.bundle.is_single:
            if inputs.is_made_up and "max_word_error_rate" in self._limits.given:
                raise InputError("--max-word-error-rate needs your own inputs: add --calibration")
            offered.append("word_error_rate")
        self._limits.check_model(offered)

    def _measure(self) -> Measurement:
        candidate, reference = self._draft.open(), self._reference
        measured = reference.measure(candidate)
        if self._judges_answers and not measured.fault:
            figures = measure(reference.bundle, candidate, reference.inputs.samples)
            return Measurement(figures.result())
        return measured

    def _attempt(self, settings: Settings) -> float:
        if settings != self._draft.settings:
            self._draft.write(self._draft.planner.plans(settings))
            self._measured = self._measure()
        return self._shortfall()

    def _shortfall(self) -> float:
        if not self._limits:
            return shortfall(self._reference.kind.floor, self._measured.figures)
        margin = _MADE_UP_MARGIN if self._reference.inputs.is_made_up else _MARGIN
        return shortfall(self._limits.given, self._measured.figures) / margin

    def _retreat(self) -> bool:
        """Whether the draft had a fault, and was written again without it."""
        from onnxq.rewriter.check.retreats import Diagnosis, in_words  # late, as it is slow to load

        planner, measured = self._draft.planner, self._measured
        assert self._draft.settings
        with self._draft.spare() as spare:

            def trial(settings: Settings) -> Measurement:
                try:
                    spare.write(planner.plans(settings))
                except InputError as error:
                    return Measurement(fault=f"cannot be made: {error}")
                return self._reference.measure(spare.open())

            diagnosis = Diagnosis(planner.plans(self._draft.settings), measured, trial)
            retreats = diagnosis.retreats()
        if retreats:
            self._retreats += in_words(retreats)
            mended = " and ".join(in_words(retreats))
            warn(f"the first rewrite {measured.trouble}, so onnxq {mended}")
            self._settings = diagnosis.apply(retreats, self._settings)
            self._attempt(self._settings)
        return bool(retreats)

    def _search(self) -> None:
        from onnxq.rewriter.check.search import Search  # late, as it is slow to load

        draft, missed = self._draft, self._shortfall()
        if missed == math.inf and not self._measured.fault:
            self._refuse_unmeasured()
        plain_size, settings, expected = draft.store.total_size, self._settings, missed
        if self._gains_from_fitting():
            settings = replace(settings, given={**settings.given, "method": "quick"})
            expected *= _FIT_GAIN
        plans, journal = (
            draft.planner.plans(settings),
            draft.calibration.journal_of_attempt(settings),
        )
        search = Search(plans, self._reference, journal, smallest=bool(self._limits))
        has_passed = self._attempt(search.run(self._attempt, expected)) <= 1
        if missed <= 1 and (not has_passed or draft.store.total_size >= plain_size):
            self._attempt(self._settings)

    def _refuse_unmeasured(self) -> None:
        figures = self._measured.figures
        for gate in (LIMITS[name] for name in self._limits.given):
            if figures[gate.key] is None:
                raise InputError(f"{gate.words} cannot be measured: it needs {gate.data}")

    def _gains_from_fitting(self) -> bool:
        """A causal model does. An encoder would suit the text that we ship, and lose on other."""
        reference, settings = self._reference, self._settings
        if reference.kind is not LANGUAGE_MODEL or reference.inputs.what != BUILT_IN_TEXT:
            return False
        jobs = [job for each in self._draft.emitted for job in each.plan.matrix_jobs]
        if settings.method != "auto" or not jobs or any(job.uses[0].routed for job in jobs):
            return False
        weights = [job.weight for job in jobs]
        if (
            max(w.k for w in weights) > _WIDEST_FITTED
            or sum(w.n * w.k for w in weights) > _MOST_FITTED
        ):
            return False
        runner = GraphRunner(reference.bundle.entry)
        return runner.interface.is_causal(runner.results)

    def _judge(self) -> None:
        measured, size = self._measured, self._draft.store.total_size
        if measured.fault:
            raise CheckFailed(f"the rewritten model {measured.fault}, so nothing was written")
        if self._limits and (broken := self._limits.broken(measured.figures)):
            raise CheckFailed(
                f"no file holds the limit, so nothing was written. With the widest formats, in "
                f"{size_text(size)}, {'; '.join(broken)} (on {self._reference.inputs.what})"
            )
        if self._shortfall() > 1 and measured.error > _RUINOUS:
            warn(f"the model {measured.trouble}, which is what the chosen formats lose")

    def _report(self, plain: float | None) -> dict[str, Any]:
        kind, figures = self._reference.kind, self._measured.figures
        limited = [LIMITS[name].key for name in self._limits.given]
        return {
            "checked": True,
            "data": self._reference.inputs.what,
            "kind": kind.name,
            "figure": next(iter(limited), kind.figure),
            **{key: figures[key] for key in (*_REPORTED, *limited)},
            "floor": dict(kind.floor),
            "meets_floor": shortfall(kind.floor, figures) <= 1,
            "limits": self._limits.given,
            "plain_int4": None if limited else plain,
            "retreats": self._retreats,
        }

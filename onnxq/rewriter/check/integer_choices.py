"""What an encoder tries before INT4 if its linears are ONNX Runtime's: the formats that are fast.

On a CPU, MatMulNBits is slower than float for many tokens, and the integer MatMul is faster.
"""

from collections.abc import Sequence
from dataclasses import replace

from onnxq.rewriter.plan import Plan
from onnxq.rewriter.plan.encoders import can_expand, is_cpu_encoder
from onnxq.rewriter.plan.formats import has_integer_matmul
from onnxq.rewriter.settings import Rule, Settings


def integer_choices(plans: Sequence[Plan]) -> list[Settings]:
    """The fastest first. There are none if the user asked for a format or a limit."""
    settings = plans[0].settings
    if not settings.chooses_widths or settings.limits or settings.compute == "float":
        return []
    if not all(has_integer_matmul(p.model, settings.target) and is_cpu_encoder(p) for p in plans):
        return []
    # GPTQ gains little at 8 bits, and less than `auto` does by evening out the inputs' channels.
    integer = {**settings.given, "bits": 8, "block_size": "channel", "method": "auto"}

    def with_options(**options: object) -> Settings:
        return replace(settings, given=integer | options)

    choices = [with_options()]
    if settings.channel_scales is None:
        choices.append(with_options(channel_scales=False))
    if settings.compute is None and all(map(can_expand, plans)):
        # The activation function's outliers move from token to token, so no scale removes them.
        jobs = (job for plan in plans for job in plan.jobs)
        if any(site.name == "mlp_down" for job in jobs for site in job.sites):
            rule = Rule({"sites": ["mlp_down"], "compute": "float"})
            choices.append(replace(choices[0], rules=(rule,)))
        choices.append(with_options(compute="float"))
    return choices

"""Steady an expert's Hessian, which comes from only the few tokens that were routed to it."""

import math
from dataclasses import replace

import numpy as np

from onnxq.rewriter.calibration.moments import Moments

_STRENGTH = 0.3  # Granite's down projections do best with about 1, and its others with 0.1


def with_prior(moments: Moments) -> Moments:
    """Add to every channel a share of the mean energy, which grows as the rows get fewer.

    Many of an expert's channels fire rarely. One that the data left idle would otherwise be given
    the other channels' error.
    """
    k = len(moments.hessian)
    share = _STRENGTH * math.sqrt(k / max(moments.rows, 1))
    prior = share * np.trace(moments.hessian) / k * np.eye(k, dtype=np.float32)
    return replace(moments, hessian=moments.hessian + prior)

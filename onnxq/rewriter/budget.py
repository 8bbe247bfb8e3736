"""Spend a size budget: choose each weight's format, as rules that a recipe can hold."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from onnxq.errors import InputError
from onnxq.graph import Model
from onnxq.graph.save import Store
from onnxq.passes.pipeline import apply_plan
from onnxq.plan import Plan, WeightJob, make_plan
from onnxq.plan.weights import stored_bytes
from onnxq.quant import WeightFormat, scale_type
from onnxq.rewriter import quantizing
from onnxq.settings import Rule, Settings
from onnxq.terminal import size_text

Choice = Mapping[WeightJob, WeightFormat]

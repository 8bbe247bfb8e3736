"""Have a decoder's first step return its KV cache in the type that the later steps read.

The first step has no past, so its attention keeps no cache, and its presents are plain tensors.
"""

import numpy as np
import onnx

from onnxq.analysis.attention.form import SCALE_BYTES, AttentionForm
from onnxq.graph import Model, to_proto
from onnxq.graph.edit import Builder, take_over
from onnxq.model.ports import ports_of
from onnxq.rewriter.passes.activations import free_the_name
from onnxq.rewriter.passes.attention import declare_caches
from onnxq.rewriter.targets.attention.cache_rows import to_cache


def match_later_cache(first: onnx.ModelProto, later: onnx.ModelProto) -> onnx.ModelProto:
    """`first`, with each output converted to the type of `later`'s output of that name."""
    model, caches = Model(first), {}
    (_, returned), (_, wanted) = ports_of(first.graph), ports_of(later.graph)
    for present in list(model.graph.outputs):
        dtype, port = returned[present.name].dtype, wanted.get(present.name)
        if port is None or port.dtype == dtype:
            continue
        head_size = (port.size(-1) or 0) - (SCALE_BYTES if port.dtype == np.int8 else 0)
        # Only the head size and the cache's type matter to a row of the cache.
        form = AttentionForm(1, 1, head_size, scale=1.0, cache=port.dtype.name)
        b = Builder(model, model.graph, f"{present.name}/cache")
        rows = b.cast(free_the_name(model, present), dtype, np.float32)
        take_over(b.op("Identity", to_cache(b, rows, form, dtype)), present)
        caches[present.name] = form
    proto = to_proto(model)
    declare_caches(proto.graph, caches)
    return proto

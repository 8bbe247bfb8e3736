"""Put an encoder's error in the decoder's terms, so that one budget can weigh the two."""

from collections.abc import Sequence

import numpy as np

from onnxq.graph import Model
from onnxq.model.interface import ENCODED, Interface, Sample
from onnxq.running.probing.effects import output_loss, probe_samples
from onnxq.running.probing.pieces import Values, cut_graph

_PROBES = 4
_NOISE = 0.05  # about what rounding does to an encoder's output, so KL still goes as its square


def kl_per_squared_error(decoder: Model, samples: Sequence[Sample], provider: str) -> float:
    """The KL that the decoder gains for a squared relative error of 1 in the encoder's output."""
    interface = Interface(decoder.proto.graph)
    results = [tensor for tensor in decoder.graph.outputs if tensor.name in interface.results]
    (whole,) = cut_graph(decoder, [results], provider=provider)
    probes = probe_samples(samples, interface, _PROBES)
    feeds = [interface.feeds(probe) for probe in probes]
    generator = np.random.default_rng(0)

    def disturbed(values: Values) -> Values:
        encoded = values[ENCODED]
        factors = 1 + _NOISE * generator.standard_normal(encoded.shape, np.float32)
        return {**values, ENCODED: (encoded * factors).astype(encoded.dtype)}

    expected = [whole.run(values) for values in feeds]
    actual = (whole.run(disturbed(values)) for values in feeds)
    return output_loss(interface, probes, expected, actual) / _NOISE**2

"""Put the error of a graph that feeds a decoder in its terms, so that one budget weighs both."""

from collections.abc import Sequence

import numpy as np

from onnxq.graph import Model
from onnxq.model.bundle import ENCODER, VISION
from onnxq.model.interface import EMBEDDINGS, ENCODED, Interface, Sample
from onnxq.model.vision_language import IS_IMAGE
from onnxq.running.probing.effects import output_loss, probe_samples
from onnxq.running.probing.pieces import Values, cut_graph

_PROBES = 4
_NOISE = 0.05  # about what rounding does to an encoder's output, so KL still goes as its square


def kl_per_squared_error(
    role: str, decoder: Model, samples: Sequence[Sample], provider: str
) -> float:
    """The KL that the decoder gains for a squared relative error of 1 in the output of `role`."""
    interface = Interface(decoder.proto.graph)
    results = [tensor for tensor in decoder.graph.outputs if tensor.name in interface.results]
    (whole,) = cut_graph(decoder, [results], provider=provider)
    probes = probe_samples(samples, interface, _PROBES)
    feeds = [interface.feeds(probe) for probe in probes]
    generator = np.random.default_rng(0)

    def disturbed(values: Values, probe: Sample) -> Values:
        name = ENCODED if role == ENCODER else EMBEDDINGS
        noise = _NOISE * generator.standard_normal(values[name].shape, np.float32)
        if role != ENCODER:  # the vision encoder makes some of the rows, and the embedding the rest
            noise[probe[IS_IMAGE] != (role == VISION)] = 0
        return {**values, name: (values[name] * (1 + noise)).astype(values[name].dtype)}

    expected = [whole.run(values) for values in feeds]
    actual = map(whole.run, map(disturbed, feeds, probes))
    return output_loss(interface, probes, expected, actual) / _NOISE**2

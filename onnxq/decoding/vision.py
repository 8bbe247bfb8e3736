"""A vision-language model's vision encoder, which makes the embeddings of images."""

import copy

import numpy as np

from onnxq.decoding.memory import OnDevice
from onnxq.decoding.sessions import open_session
from onnxq.graph import Model
from onnxq.model.interface import Sample
from onnxq.model.vision_language import encoder_runs
from onnxq.running import runtime


class VisionEncoder(OnDevice):
    def __init__(self, model: Model, provider: str, threads: int | None) -> None:
        (provider,) = runtime.provider_options(provider)
        self._session = open_session(copy.deepcopy(model.proto), provider, threads, once=True)
        super().__init__(runtime.device_of(self._session))

    def features(self, inputs: Sample) -> np.ndarray:
        """[tokens, hidden], for one image or several."""
        parts = []
        for feeds in encoder_runs(inputs):
            with self._turn, runtime.ort_errors("the vision encoder failed on this image"):
                features = self._session.run(None, feeds, runtime.quiet_run_options())[0]
            parts.append(features.reshape(-1, features.shape[-1]))
        return np.concatenate(parts)

"""A session of a text embedder, which the hosts of embedders share."""

import numpy as np

from onnxq.errors import InputError, warn
from onnxq.files import PathLike
from onnxq.model.bundle import open_bundle
from onnxq.model.config_files import read_config
from onnxq.model.interface import IDS, MASK, Sample
from onnxq.running import runtime
from onnxq.running.probing.sessions import open_model

POOLED = "sentence_embedding"

_STATES = ("last_hidden_state", "token_embeddings")


class TextSession:
    """A folder means its rewritten model, if it holds one."""

    def __init__(self, model: PathLike, provider: str, threads: int | None) -> None:
        bundle = open_bundle(model, rewritten=True)
        if not bundle.is_single or bundle.path is None:
            raise InputError(f"{model} is several graphs; an embedder is one")
        self.path, options = bundle.path, runtime.session_options()
        options.intra_op_num_threads = runtime.checked_threads(threads or 0)
        self._session, self.interface = open_model(bundle.entry, provider, options)
        self.inputs = self.interface.text_inputs()
        self.states = next((name for name in _STATES if name in self.interface.results), None)
        if self.states is None and POOLED not in self.interface.results:
            names = ", ".join(self.interface.results)
            raise InputError(f"{self.path} is no embedder: it outputs {names}, and no {_STATES[0]}")

    def run(self, output: str, sample: Sample) -> np.ndarray:
        """One output in float32, for a padded batch of any size."""
        rows, length = sample[IDS].shape
        if length > (self.inputs.fixed_length or length):
            raise InputError(f"the model takes {self.inputs.fixed_length} tokens; got {length}")
        # A graph without a mask would attend to padding, so it gets each text alone.
        size = self.inputs.fixed_batch or (rows if self.inputs.mask else 1)
        batches = [
            {key: array[start : start + size] for key, array in sample.items()}
            for start in range(0, rows, size)
        ]
        return np.concatenate([self._run(output, batch) for batch in batches], dtype=np.float32)

    def _run(self, output: str, sample: Sample) -> np.ndarray:
        """Drops the columns that are all padding, and fills up to any size that the graph fixes."""
        is_used = sample[MASK].any(axis=0)
        rows, used = len(sample[IDS]), int(is_used.sum())
        shape = self.inputs.fixed_batch or rows, self.inputs.fixed_length or max(used, 1)
        padding = (0, shape[0] - rows), (0, shape[1] - used)
        fitted = {key: np.pad(array[:, is_used], padding) for key, array in sample.items()}
        with runtime.ort_errors(f"{self.path} fails on these texts"):
            (result,) = self._session.run([output], self.interface.feeds(fitted))
        if result.ndim != 3:
            return result[:rows]
        states = np.zeros((rows, sample[MASK].shape[1], result.shape[2]), result.dtype)
        states[:, is_used] = result[:rows, :used]
        return states

    def assumed_pooling(self) -> str:
        """What sentence-transformers takes for a model that lists no modules."""
        config = read_config(self.path, "config.json")
        is_causal = str((config.get("architectures") or [""])[0]).endswith("ForCausalLM")
        mode = "lasttoken" if is_causal and config.get("is_causal", True) else "mean"
        warn(f"there is no modules.json beside {self.path}, so the pooling is taken to be {mode}")
        return mode

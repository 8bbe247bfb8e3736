"""Run a fused block and its float original through the same prompts and cached steps."""

import numpy as np
from onnxruntime import OrtValue

from tests import graphs
from tests.rewriter.attention import forms

_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(int8)": np.int8}


def rewrite(form, **options):
    original = forms.build(form)
    return original, graphs.rewrite(original, **graphs.LOSSLESS, **options)


def padded_batch():
    """Rows that are whole, padded on the left, padded on the right, and have a hole."""
    mask = np.ones((4, 11), np.int64)
    mask[1, :3] = mask[2, 5:7] = mask[3, 2] = 0
    return mask


def conversations(form, counts_ones=False):
    """Masks, each with the number of tokens in each run.

    GroupQueryAttention counts a mask's ones, and takes several tokens after a past in one row only.
    """
    if not form.cache:
        return [
            (padded_batch()[::2, :7] if counts_ones else padded_batch(), [11 - 4 * counts_ones])
        ]
    whole = (np.ones((1, 12), np.int64), [1, 7, 1, 3])
    if counts_ones or form.core == "gqa":
        return [whole, (padded_batch()[::2, :9], [7, 1, 1])]
    return [whole, (padded_batch(), [7, 1, 3])]


def talk(form, session, mask, steps, slots=0):
    """The results for the real tokens of all runs, and the last presents.

    With `slots`, one buffer of that size is both past and present.
    """
    pasts, results, end = [], [], 0
    for port in session.get_inputs()[3:]:
        shape = (len(mask), form.kv_heads, slots, port.shape[3])
        pasts.append(np.zeros(shape, _TYPES[port.type]))
    for tokens in steps:
        end += tokens
        feeds = forms.feeds(form, np.ascontiguousarray(mask[:, :end]), tokens, pasts, seed=end)
        y, *pasts = _run_in_place(session, feeds) if slots else session.run(None, feeds)
        results.append((y - feeds["x"])[mask[:, end - tokens : end] == 1])
    return np.concatenate(results), pasts


def _run_in_place(session, feeds):
    binding = session.io_binding()
    values = {name: OrtValue.ortvalue_from_numpy(array) for name, array in feeds.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output("y")
    for past, present in zip(forms.PASTS, forms.PRESENTS, strict=True):
        binding.bind_ortvalue_output(present, values[past])
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()


def tolerance(form):
    return 1e-5 if form.dtype == np.float32 else 1e-2

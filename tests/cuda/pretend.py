"""A machine with a GPU, for a process whose ONNXQ_LIBRARY is the emulated one.

The driver is tests/running/fake_driver.c. A CUDA session is the CPU provider on the emulated
kernels, which acts out graph capture. A CPU session has the installed library's CPU kernels.

    PRETEND_EVERY=N      a trial keeps one of every N checks of kernels, to be quick
    PRETEND_STALE=1      a captured graph does nothing when it is replayed
"""

import os
from importlib.util import find_spec
from unittest import mock

from onnxq.diagnosis import cuda_worker
from onnxq.running import cuda_trial, driver, runtime
from onnxq.running.binding import Library
from tests.cuda import builds

_WHOLE_CHECKS = (cuda_trial.START, "decoding loop", cuda_trial.CAPTURE)
_ONE_AT_LEAST = ("CrossAttention", "sinks")  # too few cases have these for a sample to meet one


def install(patch=setattr):
    """Trials that this process starts do the same."""
    if Library(runtime.library_path()).cuda_architectures() != ["emulated"]:
        return
    patch(driver, "DRIVER", str(builds.fake_driver()))
    first = "from tests.cuda import pretend; pretend.install(); "
    patch(cuda_trial, "_WORKER", cuda_trial._WORKER.replace("from onnxq", f"{first}from onnxq"))
    patch(cuda_worker, "checks", _thinned(cuda_worker.checks))
    if find_spec("onnxruntime"):
        patch(runtime, "cuda_obstacles", lambda device=0: [])
        patch(runtime, "session", _with_cuda(runtime.session))


def _thinned(checks):
    def some(trial):
        every = int(os.environ.get("PRETEND_EVERY", 1))
        unmet = set(_ONE_AT_LEAST)
        for index, check in enumerate(checks(trial)):
            met = unmet.intersection(check.name.split("-"))
            unmet -= met
            is_whole = check.subject in _WHOLE_CHECKS or check.name == "planning"
            if is_whole or met or index % every == 0:
                yield check

    return some


def _with_cuda(open_on_cpu):
    import onnxruntime

    from tests.decoding import pretend_cuda

    class Session(pretend_cuda.Session):
        def run_with_iobinding(self, binding, options):
            is_replay = int(options.get_run_config_entry("gpu_graph_id")) in self.captures
            if not (is_replay and os.environ.get("PRETEND_STALE")):
                super().run_with_iobinding(binding, options)

    def session(model, providers=None, **settings):
        options = runtime.provider_options(providers).get(runtime.CUDA)
        if options is None:
            with mock.patch.dict(os.environ, ONNXQ_LIBRARY=""):
                return open_on_cpu(model, providers, **settings)
        runtime._prepare_cuda(onnxruntime, 0)
        captures = options.get("enable_cuda_graph") == "1"
        return Session(open_on_cpu(model, **settings | {"threads": 1}), None, captures)

    return session

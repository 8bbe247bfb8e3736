"""Resuming, the provider, and how the work grows with depth."""

import tempfile
import tracemalloc

import numpy as np
import onnx
import pytest

import onnxq
from onnxq.graph import load
from onnxq.model.interface import Interface
from onnxq.rewriter import widths
from onnxq.rewriter.calibration import solving
from onnxq.running import runtime
from onnxq.running.probing import effects
from onnxq.running.probing import spilling as states
from tests.graphs import parsed, square_product
from tests.samples import correlated

STAGES = 3


@pytest.fixture
def folder(tmp_path):
    model = parsed(
        """(float[n, 64] x) => (float[n, 64] y) { a = MatMul(x, u) r = Tanh(a)
            b = MatMul(r, v) s = Tanh(b) y = MatMul(s, w) }""",
        **dict.fromkeys("uvw", (64, 64)),
    )
    onnx.save(model, tmp_path / "model.onnx")
    x = correlated(600) * np.tile([40, *[1] * 15], 4)  # which earns channel scales
    np.savez(tmp_path / "data.npz", x=x.reshape(10, 60, 64))
    return tmp_path


def rewrite(folder, name, **options):
    output = folder / name / "m.onnx"
    return onnxq.rewrite(folder / "model.onnx", output, calibration=folder / "data.npz", **options)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def fits(monkeypatch, most=None):
    """Count the weights that are fitted, and press Ctrl-C after so many."""
    calls, real = [], onnxq.quant.gptq.gptq

    def counted(*arguments):
        if len(calls) == most:
            raise KeyboardInterrupt
        calls.append(arguments)
        return real(*arguments)

    monkeypatch.setattr(solving, "gptq", counted)
    return calls


def interrupt(folder, monkeypatch, **options):
    fits(monkeypatch, most=2)
    with pytest.raises(KeyboardInterrupt):
        rewrite(folder, "resumed", **options)
    assert [path.name for path in (folder / "resumed").iterdir()] == ["m.onnx.onnxq-resume"]
    return fits(monkeypatch)


@pytest.mark.parametrize("options", [{}, {"max_size": "12kB"}])
def test_an_interrupted_run_resumes_and_makes_the_same_file(folder, monkeypatch, options):
    whole = rewrite(folder, "whole", **options)
    calls = interrupt(folder, monkeypatch, **options)
    monkeypatch.setattr(widths, "measure_losses", None)
    resumed = rewrite(folder, "resumed", **options)
    assert len(calls) == STAGES - 2
    assert contents(folder / "resumed") == contents(folder / "whole")
    assert resumed["weights"] == whole["weights"]
    assert "Resumed" in resumed["steps"][0]


def test_a_stage_that_was_cut_short_is_fitted_again(folder, monkeypatch):
    rewrite(folder, "whole")
    calls = interrupt(folder, monkeypatch)
    (file,) = folder.rglob("*.stage1.npz")
    file.write_bytes(file.read_bytes()[:1000])
    rewrite(folder, "resumed")
    assert len(calls) == STAGES - 1
    assert contents(folder / "resumed") == contents(folder / "whole")


@pytest.mark.parametrize("change", ["data", "options"])
def test_another_run_takes_nothing_from_the_journal(folder, monkeypatch, change):
    calls = interrupt(folder, monkeypatch)
    if change == "data":
        np.savez(folder / "data.npz", x=correlated(600, seed=1).reshape(10, 60, 64))
    summary = rewrite(folder, "resumed", seed=1 if change == "options" else None)
    assert (len(calls), summary["steps"]) == (STAGES, [])


def test_a_refusal_leaves_no_journal_but_spares_an_earlier_one(folder, monkeypatch):
    def refuse(*_):
        raise onnxq.InputError("no")

    interrupt(folder, monkeypatch)
    kept = set(folder.rglob("*.stage*"))
    monkeypatch.setattr(solving, "gptq", refuse)
    for name in ("resumed", "new"):
        with pytest.raises(onnxq.InputError):
            rewrite(folder, name, max_size="12kB")
    assert kept and kept <= set(folder.rglob("*.stage*"))
    assert not (folder / "new").exists()


@pytest.mark.parametrize("held", [0, 50_000])
@pytest.mark.parametrize(
    "options",
    [{}, {"max_size": "12kB"}, {"target": "qdq", "sites": "weights,linear_in", "block_size": 64}],
)
def test_activations_that_wait_on_disk_make_the_same_file(folder, monkeypatch, held, options):
    rewrite(folder, "held", **options)
    monkeypatch.setattr(states, "_MOST_HELD_BYTES", held)
    rewrite(folder, "spilled", **options)
    assert contents(folder / "spilled") == contents(folder / "held")


def test_memory_does_not_grow_with_the_samples(monkeypatch):
    monkeypatch.setattr(states, "_MOST_HELD_BYTES", 1 << 20)
    tracemalloc.start()
    ones = np.ones(1 << 14, np.float32)
    first = states.States([{"ones": ones, "index": index} for index in range(400)])
    second = first.after(lambda values: {**values, "x": values["ones"] * values["index"]})  # 26 MB
    third = second.after(lambda values: {**values, "x": values["x"] + 1})
    sums = [float(values["x"].mean()) for values in third]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sums == list(range(1, 401)) and peak < 8 << 20
    assert third[399]["ones"] is ones


def test_a_full_temporary_folder_is_named_and_the_run_can_resume(folder, monkeypatch):
    def fill_up(*arguments):
        monkeypatch.setattr(states, "_MOST_HELD_BYTES", 0)
        monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: open("/dev/full", "r+b"))  # noqa: SIM115
        return onnxq.quant.gptq.gptq(*arguments)

    monkeypatch.setattr(solving, "gptq", fill_up)
    with pytest.raises(OSError, match=r"No space left.*TMPDIR") as failure:
        rewrite(folder, "out")
    assert failure.value.filename == tempfile.gettempdir()
    monkeypatch.undo()
    assert "Resumed" in rewrite(folder, "out")["steps"][0]


def test_every_piece_opens_on_the_provider(folder, monkeypatch):
    """The CPU acts for the GPU, so this shows only what is asked for."""
    asked, real = [], runtime.session

    def session(model, provider, **options):
        asked.append(provider)
        return real(model, **options)

    options = {"target": "qdq", "sites": "weights,linear_in", "max_size": "1MB", "fuse": False}
    monkeypatch.setattr(runtime, "session", session)
    monkeypatch.setattr(runtime, "cuda_obstacles", lambda: [])
    summary = rewrite(folder, "out", provider="cuda", **options)
    assert set(asked) == {"cuda"}
    assert "cuda" not in (folder / summary["recipe"]).read_text().replace(str(folder), "")


def test_a_provider_that_cannot_be_had_is_refused_at_once(folder, no_driver):
    for provider, words in (("cuda", "CUDA cannot be used"), ("gpu", "must be one of cpu, cuda")):
        with pytest.raises(onnxq.InputError, match=words):
            rewrite(folder, "out", provider=provider)
    assert not (folder / "out").exists()


def chain_effects(depth):
    """Each site adds noise of a known power. Returns measured over true, and the steps run."""
    random = np.random.default_rng(0)
    powers, runs = 1e-6 * 10 ** random.uniform(0, 2, depth), []
    noises = random.standard_normal((depth, 32, 64)) * np.sqrt(powers)[:, None, None]

    def step(sites, values):
        runs.append(1)
        noisy = values["x"] + sum(noises[site] for site in sites)
        return dict.fromkeys(["x", *interface.results], noisy)

    interface = Interface(load(square_product()).proto.graph)
    kinds, entries = {site: site % 4 for site in range(depth)}, [[site] for site in range(depth)]
    probes = [{"x": np.ones((32, 64))}]
    steps, effort = iter([step] * depth), effects.Effort(bands=8)
    losses = effects.site_effects(interface, probes, kinds, entries, steps, effort)
    return np.array([losses[site] for site in range(depth)]) / powers, len(runs)


def test_effects_are_found_in_work_that_is_linear_in_depth():
    (shallow, few), (deep, many) = chain_effects(40), chain_effects(400)
    np.testing.assert_allclose(np.concatenate([shallow, deep]), 1, rtol=0.2)
    assert many < 12 * few

"""Quantize one model in several ways, and measure what each cost and what it lost.

    python benchmarks/accuracy.py MODEL.onnx --calibration wikitext2-valid.txt \
        --text wikitext2-test.txt [OTHER.txt ...] [--rows default text ...] [--max-size 106MB]

Each row is made by a process of its own, whose time and peak memory are reported. The `ort` rows
are ONNX Runtime's quantizer, asymmetric with blocks of 32 and int8 compute, as ours are.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import onnx

import onnxq

ROWS = ("ort-rtn", "ort-hqq", "default", "text", "text-unscaled", "self", "budget")


def quantize_with_ort(model: Path, output: Path, method: str) -> None:
    from onnxruntime.quantization import matmul_nbits_quantizer as ort

    ort.logger.setLevel("ERROR")
    config = ort.HQQWeightOnlyQuantConfig(block_size=32) if method == "hqq" else None
    quantizer = ort.MatMulNBitsQuantizer(
        onnx.load(model), block_size=32, is_symmetric=False, accuracy_level=4, algo_config=config
    )
    quantizer.process()
    output.with_name(output.name + ".data").unlink(missing_ok=True)  # or it would be appended to
    quantizer.model.save_model_to_file(str(output), use_external_data_format=True)


def make(row: str, output: Path, options: argparse.Namespace) -> tuple[float, float, float]:
    """Write the row's file. Returns seconds, CPU seconds and peak gigabytes."""
    started = time.perf_counter()
    if row.startswith("ort-"):
        quantize_with_ort(options.model, output, row.removeprefix("ort-"))
    else:
        calibration = {"default": None, "self": "self"}.get(row, options.calibration)
        max_size = options.max_size if row == "budget" else None
        scales = False if row == "text-unscaled" else None
        onnxq.rewrite(
            options.model, output, calibration=calibration, max_size=max_size, channel_scales=scales
        )
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return time.perf_counter() - started, usage.ru_utime + usage.ru_stime, peak_memory()


def peak_memory() -> float:
    """Linux's own figure, since getrusage would count the parent's peak too."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e9


def loss_text(result: dict) -> str:
    if result["kl"] is None:
        return f"cosine {result['cosine']:.5f}, error {result['relative_error']:.2%}"
    text = f"KL {result['kl']:.4f}, top-1 {result['top1_agreement']:.1%}"
    if result["perplexity"] is not None:
        text += f", perplexity {result['reference_perplexity']:.2f} to {result['perplexity']:.2f}"
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("--calibration", type=Path, required=True)
    parser.add_argument("--text", type=Path, nargs="+", required=True)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--max-size", default="106MB")
    parser.add_argument("--keep", type=Path, help="a folder to leave the files in")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for row in options.rows:
            output = folder / f"{row}.onnx"
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                seconds, cpu, memory = fresh.submit(make, row, output, options).result()
            size = sum(file.stat().st_size for file in folder.glob(f"{row}.onnx*")) / 1e6
            print(f"{row}: {size:.1f} MB, {seconds:.0f} s, {cpu:.0f} CPU s, {memory:.2f} GB")
            for text in options.text:
                result = onnxq.compare(options.model, output, text=text)
                print(f"  {text.name}: {loss_text(result)}", flush=True)


if __name__ == "__main__":
    main()

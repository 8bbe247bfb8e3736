"""`make demo`: export a model, rewrite it, and print its size, speed and accuracy."""

import shlex
import subprocess
import sys
from pathlib import Path

TEXT = Path(__file__).with_name("text.txt")


def step(title: str, module: str, *arguments: object) -> None:
    """Show a command as a user would type it, and run it."""
    words = [module, *map(str, arguments)]
    shown = words if module == "onnxq" else ["python", "-m", *words]
    print(f"\n== {title}\n$ {shlex.join(shown)}", flush=True)
    code = subprocess.run([sys.executable, "-m", *words]).returncode
    if code:
        sys.exit(code)


def main(source: str) -> None:
    folder = Path("out", Path(source).name)
    original, rewritten = folder / "model.onnx", folder / "model.int4.onnx"
    if source == "tiny":
        step("Export", "models.export", folder, "--tied", "--width", 256)
    else:
        step("Export", "onnxq", "export", source, "-o", folder)
    step("Size", "onnxq", "rewrite", original)
    step("Speed", "onnxq", "bench", original, rewritten)
    step(
        "Accuracy", "onnxq", "compare", original, rewritten, "--text", TEXT.relative_to(Path.cwd())
    )
    if source == "tiny":
        print("\nThe small Llama's weights are random, so its perplexity means nothing.")


if __name__ == "__main__":
    main(sys.argv[1])

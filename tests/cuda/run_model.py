"""Compare a whole model's logits on CUDA with the CPU's, through the decoding loop.

The script is that of `onnxq doctor`'s tiny decoder: a prompt, steps, guesses and a batch.
"""

import argparse
import json
import sys
from pathlib import Path

from onnxq.diagnosis import tiny_decoder
from onnxq.diagnosis.tiny_decoder import Shape
from onnxq.model.bundle import open_bundle
from tests.cuda import pretend

# With random weights. The first has the shape of Llama 3.2 1B.
SHAPES = {"1B": Shape(16, 32, 8, 64, 8192, 128256), "tiny": Shape()}
MOST_ERROR = 0.1  # for a rewritten file, the CPU rounds activations to 8 bits


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help=f"a rewritten causal model, or one of {', '.join(SHAPES)}")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    pretend.install()
    shape = SHAPES.get(options.model)
    model = tiny_decoder.build(shape) if shape else open_bundle(options.model, rewritten=True)
    errors = tiny_decoder.logit_errors(model, capture=True)
    for when, error in errors.items():
        print(f"{error:8.3%} {when}")
    if options.json:
        options.json.write_text(json.dumps({"model": options.model, "errors": errors}))
    return int(not all(error <= MOST_ERROR for error in errors.values()))


if __name__ == "__main__":
    sys.exit(main())

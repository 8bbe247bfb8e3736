"""Write the small Llama as ONNX, with a tokenizer: `python -m models.export DIR`."""

import argparse
import warnings
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE

from models.llama import Config, Llama


def export(model: Llama, folder: str | Path, *, dynamo: bool = False, opset: int = 18) -> Path:
    """Write `model.onnx` (input_ids to logits, any batch and length) and `tokenizer.json`."""
    path = Path(folder) / "model.onnx"
    path.parent.mkdir(parents=True, exist_ok=True)
    axes = {0: "batch", 1: "length"}
    if dynamo:
        options = {"dynamic_shapes": {"input_ids": axes}, "external_data": False}
    else:
        options = {"dynamic_axes": {"input_ids": axes, "logits": axes}}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch's notices about its own exporters
        torch.onnx.export(
            model,
            (torch.zeros(2, 8, dtype=torch.int64),),
            path,
            input_names=["input_ids"],
            output_names=["logits"],
            opset_version=opset,
            dynamo=dynamo,
            verbose=False,
            **options,
        )
    byte_tokenizer().save(str(path.with_name("tokenizer.json")))
    return path


def byte_tokenizer() -> Tokenizer:
    """256 tokens, one for each byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description="Export a small Llama with random weights.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--width", type=int, default=Config.width, help="a multiple of 8")
    parser.add_argument("--layers", type=int, default=Config.layers)
    parser.add_argument("--tied", action="store_true", help="share the embedding with the head")
    parser.add_argument("--dynamo", action="store_true", help="use torch's newer, slower exporter")
    options = parser.parse_args()
    config = Config(
        width=options.width,
        mlp_width=options.width * 5 // 2,
        layers=options.layers,
        tied=options.tied,
    )
    print(export(Llama(config), options.folder, dynamo=options.dynamo))


if __name__ == "__main__":
    main()

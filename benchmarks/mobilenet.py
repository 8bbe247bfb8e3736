"""timm's MobileNetV2 as an ONNX file, built from its weights, since timm needs torchvision."""

import shutil
from itertools import count
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file

CHECKPOINT = "timm/mobilenetv2_100.ra_in1k"
STAGES = ((2, 2), (3, 2), (4, 2), (3, 1), (3, 2), (1, 1))  # after the first: blocks, and stride


def write_mobilenet(folder: Path) -> None:
    """Each BatchNorm is folded into its Conv, as an exporter does."""
    weights = load_file(hf_hub_download(CHECKPOINT, "model.safetensors"))
    constants = {"zero": np.float32(0), "six": np.float32(6)}
    nodes, numbers = [], count()

    def op(name: str, *inputs: str, **attributes: object) -> str:
        nodes.append(helper.make_node(name, inputs, [f"{name}_{next(numbers)}"], **attributes))
        return nodes[-1].output[0]

    def conv(x: str, name: str, norm: str, stride: int = 1, relu6: bool = True) -> str:
        weight = weights[f"{name}.weight"]
        gain = weights[f"{norm}.weight"] / np.sqrt(weights[f"{norm}.running_var"] + 1e-5)
        constants[f"{name}.weight"] = weight * gain[:, None, None, None]
        constants[f"{name}.bias"] = weights[f"{norm}.bias"] - gain * weights[f"{norm}.running_mean"]
        group, pads = len(weight) if weight.shape[1] == 1 else 1, [weight.shape[2] // 2] * 4
        operands = (x, f"{name}.weight", f"{name}.bias")
        y = op("Conv", *operands, group=group, pads=pads, strides=[stride] * 2)
        return op("Clip", y, "zero", "six") if relu6 else y

    x = conv("pixel_values", "conv_stem", "bn1", stride=2)
    x = conv(x, "blocks.0.0.conv_dw", "blocks.0.0.bn1")
    x = conv(x, "blocks.0.0.conv_pw", "blocks.0.0.bn2", relu6=False)
    for stage, (blocks, stride) in enumerate(STAGES, start=1):
        for block in range(blocks):
            at = f"blocks.{stage}.{block}"
            y = conv(x, f"{at}.conv_pw", f"{at}.bn1")
            y = conv(y, f"{at}.conv_dw", f"{at}.bn2", 1 if block else stride)
            y = conv(y, f"{at}.conv_pwl", f"{at}.bn3", relu6=False)
            x = op("Add", y, x) if block else y
    x = op("Flatten", op("GlobalAveragePool", conv(x, "conv_head", "bn2")))
    head = {name: weights[name] for name in ("classifier.weight", "classifier.bias")}
    nodes.append(helper.make_node("Gemm", [x, *head], ["logits"], transB=1))

    graph = helper.make_graph(
        nodes,
        "mobilenet",
        [helper.make_tensor_value_info("pixel_values", TensorProto.FLOAT, ["batch", 3, 224, 224])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", 1000])],
        [numpy_helper.from_array(np.array(v), name) for name, v in (constants | head).items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    onnx.save(model, folder / "model.onnx")
    shutil.copyfile(hf_hub_download(CHECKPOINT, "config.json"), folder / "config.json")

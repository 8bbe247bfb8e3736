"""Runs a vision-language folder as a host runs a published one, with none of onnxq's decoding."""

import numpy as np

import onnxq
from tests.hub_models import VOCABULARY
from tests.vision_language import picture, prompt_inputs

GRAPHS = ["vision_encoder.onnx", "embed_tokens.onnx", "decoder_model_merged.onnx"]
SIZES = ([(40, 40)], [(70, 30), (16, 16), (24, 90)])


class Host:
    def __init__(self, folder, model):
        self.vision, self.embedding, self.decoder = (onnxq.session(folder / g) for g in GRAPHS)
        self.model = model

    def features(self, inputs):
        arrays = {name: tensor.numpy() for name, tensor in inputs.items()}
        arrays["grid_thw"] = arrays.get("image_grid_thw")
        types = {"tensor(bool)": bool, "tensor(float16)": np.float16}
        feeds = {
            port.name: np.asarray(arrays[port.name], types.get(port.type))
            for port in self.vision.get_inputs()
        }
        (features,) = self.vision.run(["image_features"], feeds)
        return features.reshape(-1, features.shape[-1])

    def prompt(self, inputs):
        """The decoder's inputs, but for its cache."""
        ids = inputs["input_ids"].numpy()
        (embeddings,) = self.embedding.run(["inputs_embeds"], {"input_ids": ids})
        embeddings[ids == self.model.config.image_token_id] = self.features(inputs)
        feeds = {"inputs_embeds": embeddings, "attention_mask": np.ones_like(ids)}
        feeds["position_ids"] = np.arange(ids.size)[None]
        if "image_grid_thw" in inputs:
            needed = ("input_ids", "mm_token_type_ids", "image_grid_thw")
            positions, _ = self.model.model.get_rope_index(**{n: inputs[n] for n in needed})
            feeds["position_ids"] = positions.numpy()
        if "token_type_ids" in inputs:
            feeds["token_type_ids"] = inputs["token_type_ids"].numpy()
        return feeds

    def greedy_logits(self, inputs, count):
        feeds, rows = self.prompt(inputs), []
        pasts = [port for port in self.decoder.get_inputs() if port.name.startswith("past")]
        cache = {p.name: np.zeros((1, p.shape[1], 0, p.shape[3]), np.float32) for p in pasts}
        for _ in range(count):
            logits, *presents = self.decoder.run(None, feeds | cache)
            cache = dict(zip(cache, presents, strict=True))
            rows.append(logits[0, -1])
            token = logits[:, -1:, :VOCABULARY].argmax(-1)
            positions = feeds["position_ids"]
            feeds["inputs_embeds"] = self.embedding.run(None, {"input_ids": token})[0]
            feeds["attention_mask"] = np.pad(feeds["attention_mask"], ((0, 0), (0, 1)), "edge")
            feeds["position_ids"] = np.full_like(positions[..., :1], positions.max() + 1)
            if "token_type_ids" in feeds:
                feeds["token_type_ids"] = np.zeros_like(token)
        return np.stack(rows)


def question(name, sizes):
    return prompt_inputs(name, "What is it?", [picture(*size) for size in sizes])

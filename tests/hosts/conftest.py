import importlib.util

import onnx
import pytest

import onnxq
from tests.needs import need


@pytest.fixture(scope="session")
def library():
    need(importlib.util.find_spec("sentence_transformers"), "sentence-transformers")
    return importlib.import_module("sentence_transformers")


@pytest.fixture(scope="session")
def exported(library, tmp_path_factory):
    """A tiny BERT's folder as sentence-transformers saves it, and the folder of its export."""
    from sentence_transformers.sentence_transformer import modules
    from tokenizers import processors

    from tests.hub_models import BEGIN, END, tiny_model, tiny_tokenizer

    root = tmp_path_factory.mktemp("embedder")
    tiny_model("bert", num_hidden_layers=1).save_pretrained(root / "bare")
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = None
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        f"{BEGIN} $A {END}", None, [(BEGIN, 0), (END, 1)]
    )
    tokenizer.save_pretrained(root / "bare")
    steps = [
        modules.Transformer(str(root / "bare"), max_seq_length=40),
        modules.Pooling(64, "cls"),
        modules.Normalize(),
    ]
    prompts = {"query": "Find: ", "document": "Text: "}
    library.SentenceTransformer(modules=steps, prompts=prompts, device="cpu").save(
        str(root / "source"), create_model_card=False
    )
    onnxq.export(str(root / "source"), root / "onnx")
    return root / "source", root / "onnx"


@pytest.fixture(scope="session")
def bare_graph(exported):
    """The export, with each token's state as its only output."""
    model = onnx.load(exported[1] / "model.onnx")
    del model.graph.output[1:]
    return model

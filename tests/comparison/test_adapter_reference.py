import numpy as np
import torch

from onnxq.comparison.runners import is_torch_source, torch_runner
from onnxq.model.interface import Interface
from tests.exporting.test_adapters import DOWN, IDS, pair, save_adapter, with_side_path
from tests.graphs import bigram
from tests.hub_models import save_tiny_model


def test_an_adapter_is_merged_into_the_reference(tmp_path):
    model, adapter = save_tiny_model(tmp_path / "base", "llama"), tmp_path / "adapter"
    save_adapter(adapter, pair(DOWN, 128, 64), base_model_name_or_path=str(tmp_path / "base"))
    run = torch_runner(adapter, Interface(bigram(np.eye(4)).graph))
    with torch.no_grad():
        expected = with_side_path(model, DOWN, 128, 64)(IDS).logits
    assert is_torch_source(adapter)
    np.testing.assert_allclose(run({"input_ids": IDS.numpy()})["logits"], expected, atol=1e-4)

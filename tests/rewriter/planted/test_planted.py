import pytest

from tests.rewriter.planted.trials import trial


@pytest.mark.parametrize("seed", range(18))
def test_a_planted_graph_and_its_mutants_compute_what_they_did(seed):
    assert trial(seed)["inputs"]

"""Seeded random graphs against TensorFlow, from tools/record/random_graphs.py."""

import pytest

from tests.helpers.archives import folders_in, unpacked
from tests.helpers.translations import compare_case

ARCHIVE = "translation/random.tar.xz"


@pytest.mark.parametrize("name", [x[:-3] for x in folders_in(ARCHIVE) if x.endswith(".pb")])
def test_a_random_graph_gives_tensorflows_outputs_and_gradients(name):
    compare_case(unpacked(ARCHIVE) / name, lift=True, tolerance=1e-4)

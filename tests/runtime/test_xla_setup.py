"""The parts of XLA's support that need no torch-xla."""

from collections import namedtuple
from importlib.util import find_spec

import pytest
import torch

import torchport
from tests.contract.entries.estimator import ENTRIES
from torchport._tpu import count_chips, offline_settings
from torchport.runtime import SPMDStrategy, XLAAccelerator
from torchport.runtime.xla.joining import join_batches
from torchport_compat.errors import ConfigError

(ENTRY,) = ENTRIES
OFFLINE = {"TPU_SKIP_MDS_QUERY": "1", "TPU_ACCELERATOR_TYPE": "v4-8"}


@pytest.mark.skipif(find_spec("torch_xla") is not None, reason="torch-xla is installed")
@pytest.mark.parametrize(
    "use",
    [
        XLAAccelerator,
        lambda: SPMDStrategy(2),
        lambda: ENTRY.open(accelerator="xla").train(ENTRY.input_fn(), steps=1),
        lambda: ENTRY.open(accelerator="xla", devices=2).evaluate(ENTRY.input_fn()),
        lambda: next(ENTRY.open(accelerator="xla").predict(ENTRY.input_fn())),
    ],
)
def test_without_torch_xla_the_error_says_what_to_install(use):
    with pytest.raises(torchport.TorchportError, match=r"pip install .*torch-xla"):
        use()


def test_only_tpus_count_among_the_pci_devices(tmp_path):
    cards = [("0x1ae0", "0x005e"), ("0x1ae0", "0x006f"), ("0x1ae0", "0x0042"), ("0x10de", "0x005e")]
    for slot, (vendor, device) in enumerate(cards):
        (tmp_path / str(slot)).mkdir()
        (tmp_path / str(slot) / "vendor").write_text(f"{vendor}\n")
        (tmp_path / str(slot) / "device").write_text(f"{device}\n")
    (tmp_path / "unreadable").mkdir()
    assert count_chips(tmp_path) == 2
    assert count_chips(tmp_path / "no such bus") == 0


@pytest.mark.parametrize(
    ("environment", "chips", "added"),
    [
        ({}, 0, OFFLINE),
        ({"TPU_SKIP_MDS_QUERY": "", "PJRT_DEVICE": "TPU"}, 0, OFFLINE),
        ({"TPU_ACCELERATOR_TYPE": "v6e-4"}, 0, {"TPU_SKIP_MDS_QUERY": "1"}),
        (OFFLINE, 0, {}),
        ({}, 4, {}),
    ],
)
def test_torch_xla_is_kept_offline_where_there_is_no_tpu(environment, chips, added):
    assert offline_settings(environment, chips) == added


def test_batches_are_joined_through_any_nesting():
    Pair = namedtuple("Pair", "features labels")
    one = Pair({"x": torch.ones(2, 3), "id": ["a", "b"], "scale": 2}, None)
    other = Pair({"x": torch.zeros(1, 3), "id": ["c"], "scale": 2}, None)
    joined = join_batches([one, other])
    assert joined.features.pop("x").tolist() == [[1] * 3, [1] * 3, [0] * 3]
    assert joined == Pair({"id": ["a", "b", "c"], "scale": 2}, None)


@pytest.mark.parametrize(
    "parts",
    [
        (torch.ones(2, 3), torch.ones(2, 4)),
        (torch.tensor(1.0), torch.tensor(2.0)),
        ([torch.ones(2)], [torch.ones(2), torch.ones(2)]),
    ],
)
def test_batches_that_cannot_be_joined_are_refused(parts):
    with pytest.raises(ConfigError, match="Pad every batch"):
        join_batches([{"x": part} for part in parts])

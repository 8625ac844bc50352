"""An export changes nothing that other code can see, even while it runs."""

import torch
from torch import nn

from tests.export.exported import export
from tests.helpers.process import process_state
from tests.helpers.weights import assert_same_weights, snapshot

GLOBALS = globals()


def visible_state():
    """All but what the exporter itself has to change for a while."""
    own = ("torch's generator", "warning filters", "log levels", "torch's modes", "environment")
    return set(GLOBALS), {k: v for k, v in process_state().items() if k not in own}


def flatten(x):
    return x.view(len(x), -1)


class Base(nn.Module):
    @torch.no_grad()
    def forward(self, x):
        return self.column(flatten(x).view(len(x), -1))

    @staticmethod
    def column(x):
        return x.view(len(x), -1, 1)


class UsesLen(Base):
    def __init__(self, report):
        super().__init__()
        self.report, self.rows = report, lambda x: x.view(len(x), -1)

    def forward(self, x):
        self.report(visible_state())
        return self.rows(super().forward(x)) + len([1, 2])


def test_len_stays_dynamic_and_the_process_stays_as_it_is(tmp_path):
    seen = []
    net, before = UsesLen(seen.append), visible_state()
    export(net, tmp_path, torch.randn(2, 3, 2)).assert_matches(net, torch.randn(5, 3, 2))
    assert seen == [before] * len(seen) != []
    assert "forward" not in vars(net)


def test_an_export_leaves_the_process_as_it_was(tmp_path):
    net, x = nn.Linear(2, 2), torch.ones(2, 2)
    export(net, tmp_path, x)  # the first imports the exporter
    before = process_state()
    export(net, tmp_path, x)
    assert process_state() == before


class Merging(nn.Linear):
    """Folds an adapter into its weight on `eval()`, as LoRA's layers do."""

    def train(self, mode=True):
        if mode != self.training:
            self.weight.data += -1 if mode else 1
        return super().train(mode)


def test_a_layer_that_changes_its_weight_for_evaluation_is_put_back(tmp_path):
    net = Merging(2, 2)
    before = snapshot(net)
    export(net, tmp_path, torch.ones(2, 2))
    assert_same_weights(net, before)

"""An export changes nothing that other code can see, even while it runs."""

import logging
import sys
import warnings

import torch
from torch import nn
from torch.nn.utils import rnn

from tests.export.exported import export
from tests.helpers.weights import assert_same_weights, snapshot

GLOBALS = globals()


def process_state():
    return (
        set(GLOBALS),
        rnn.pack_padded_sequence,
        (sys.stdout, sys.stderr),
        logging.getLogger("someone.else").isEnabledFor(logging.ERROR),
    )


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
        self.report(process_state())
        return self.rows(super().forward(x)) + len([1, 2])


def test_len_stays_dynamic_and_the_process_stays_as_it_is(tmp_path):
    seen = []
    net, before = UsesLen(seen.append), process_state()
    export(net, tmp_path, torch.randn(2, 3, 2)).assert_matches(net, torch.randn(5, 3, 2))
    assert seen == [before] * len(seen) != []
    assert "forward" not in vars(net)


def test_a_second_export_leaves_the_loggers_filters_and_generators(tmp_path):
    def settings():
        loggers = logging.root.manager.loggerDict.items()
        levels = {name: each.level for name, each in loggers if getattr(each, "level", 0)}
        return levels, list(warnings.filters), torch.get_rng_state().tolist()

    net, x = nn.Linear(2, 2), torch.ones(2, 2)
    export(net, tmp_path, x)  # the first imports libraries, which set up their logging
    before = settings()
    export(net, tmp_path, x)
    assert settings() == before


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

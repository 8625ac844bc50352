"""Python's branches and loops as ONNX's If and Loop."""

import pytest
import torch

from tests.export.exported import export
from torchport import ops


class Decay(torch.nn.Module):
    def forward(self, x):
        state = x[:, 0]
        for step in x[:, 1:].unbind(1):
            state = state / 2 + step if step.amax() > 0 else -state
        return state


class Growing(torch.nn.Module):
    def forward(self, x):
        y, sums = x[:, 0], []
        while True:
            total = y.abs().sum()
            if total > 40:
                break
            y = torch.cat([y, y[:, :1].abs() + 1], 1)
            sums.append(total)
        return y, torch.stack(sums)


class EarlyReturn(torch.nn.Module):
    def forward(self, x):
        if x.shape[1] > 4 and x.sum() > 0:
            return x[:, :2] * 2
        return x.tanh()


class Suppressing(torch.nn.Module):
    def forward(self, x):
        boxes = x.flatten(0, 1)
        return ops.non_max_suppression(boxes, boxes.sum(1), 5, 0.2)


@pytest.mark.parametrize(
    ("net", "operator"),
    [(Decay, "Loop"), (Growing, "Loop"), (EarlyReturn, "If"), (Suppressing, "NonMaxSuppression")],
)
def test_control_flow_holds_at_other_sizes_and_values(net, operator, tmp_path, capfd):
    torch.manual_seed(0)
    model = export(net(), tmp_path, torch.randn(2, 3, 4), {"x": [1]})
    assert operator in model.operators
    for length, shift in [(1, 0), (6, 1), (6, -1), (9, -1.5)]:
        model.assert_matches(net(), torch.randn(3, length, 4) + shift)
    assert capfd.readouterr() == ("", "")

"""Lists and tensors that a branch or a loop changes in place."""

import pytest
import torch

from tests.export.exported import export
from torchport.export import ExportError


class Filters(torch.nn.Module):
    def forward(self, x):
        kept = []
        for step in x.unbind(1):
            if step.sum() > 0:
                kept.append(step)
        kept.append(x[:, 0] * 2)
        return torch.stack(kept), torch.cat(kept)


class ReadsItsList(torch.nn.Module):
    def forward(self, x):
        states, firsts = [], []
        for step in x.unbind(1):
            last = states[-1].tanh() if len(states) > 0 else step
            states.append(last + step)
            states.append(states[0] - step)
            firsts.append(step[0])
        return torch.stack(states), torch.stack(firsts)


class NestedLoops(torch.nn.Module):
    def forward(self, x):
        sums = []
        for row in x:
            for step in row:
                sums.append(step.sum())
        return torch.stack(sums)


class ComputedIndex(torch.nn.Module):
    def forward(self, x):
        slots = list(x[0].unbind(1))
        copy = list(slots)
        slots[x.sum((0, 1)).argmax().item()] = -x[0, :, 0]
        if x.sum() > 0:
            copy[1] = slots[2]
        return torch.stack(slots), torch.stack(copy)


class ComputedSizes(torch.nn.Module):
    def forward(self, x):
        rows = []
        for step in x.unbind(1):
            if len(rows) < 2:
                rows.append(step.sum() + torch.arange(x.sum((0, 1)).argmax().item() + 1))
        return torch.stack(rows)


class InPlace(torch.nn.Module):
    def forward(self, x):
        y, marks = x * 2, torch.zeros(4)
        if x.sum() > 0:
            y += 1
        for step in x.unbind(1):
            if step.sum() > 0:
                marks[1] = marks[1] + step.amax()
        return y, marks


@pytest.mark.parametrize(
    "net",
    [
        Filters,
        *(
            pytest.param(net, marks=pytest.mark.slow)
            for net in (InPlace, ReadsItsList, NestedLoops, ComputedIndex, ComputedSizes)
        ),
    ],
)
def test_writes_hold_at_other_sizes_and_values(net, tmp_path):
    torch.manual_seed(0)
    model = export(net(), tmp_path, torch.randn(2, 3, 4) + 2, {"x": [1]})
    for length, shift in [(1, 0), (6, 0), (6, 2), (9, -3)]:
        model.assert_matches(net(), torch.randn(3, length, 4) + shift)


class TwoNames(torch.nn.Module):
    def forward(self, x):
        rows = other = [x]
        if x.sum() > 0:
            rows.append(-x)
        return torch.stack(other)


class ChoosesAList(torch.nn.Module):
    def forward(self, x):
        one, other = [x], [-x]
        chosen = one if x.sum() > 0 else other
        one.append(x)
        return torch.stack(chosen), torch.stack(one)


class CallersList(torch.nn.Module):
    def add(self, rows, x):
        if x.sum() > 0:
            rows.append(-x)

    def forward(self, x):
        rows = [x]
        self.add(rows, x)
        return torch.stack(rows)


@pytest.mark.parametrize("net", [TwoNames, ChoosesAList, CallersList])
def test_a_write_that_a_second_variable_would_miss_is_refused(net, tmp_path):
    # The example takes the branch on which a copy would do.
    with pytest.raises(ExportError, match=r"test_lists.py, line .* two variables hold"):
        export(net(), tmp_path, -torch.ones(2, 3))
    assert not list(tmp_path.iterdir())


class Counts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.count = torch.nn.Buffer(torch.zeros(()))

    def forward(self, x):
        if x.sum() > 0:
            self.count += 1
        return x + self.count


def test_a_write_to_an_attribute_in_a_branch_is_refused(tmp_path):
    with pytest.raises(ExportError, match="an attribute is written in a branch"):
        export(Counts(), tmp_path, torch.ones(2, 3))


class WritesADictionary(torch.nn.Module):
    def forward(self, x):
        found = {"x": x}
        if x.sum() > 0:
            found["x"] = -x
        return found["x"]


class WritesThroughALayer(torch.nn.Module):
    def forward(self, x):
        y = x - 2
        return (torch.nn.ReLU(inplace=True)(y) * 2 if x.sum() > 0 else y) + y


class HasAView(torch.nn.Module):
    def forward(self, x):
        y = x * 2
        first = y[:, 0]
        if x.sum() < 0:
            y += 1
        return y, first


@pytest.mark.parametrize("net", [WritesADictionary, WritesThroughALayer, HasAView])
def test_a_write_that_would_hold_on_both_sides_or_on_neither_is_refused(net, tmp_path):
    with pytest.raises(ExportError, match=r"test_lists.py, line .* changes \w+ in place"):
        export(net(), tmp_path, torch.ones(2, 3))

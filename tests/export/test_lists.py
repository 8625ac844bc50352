"""Lists and tensors that a branch or a loop changes in place."""

import pytest
import torch

from tests.export.exported import export
from torchport import nn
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


class Detections(torch.nn.Module):
    """Each step finds another number of rows, and perhaps none."""

    def forward(self, x):
        found = []
        for step in x.unbind(1):
            found.append(step[step[:, 0] > 0])
        return torch.cat(found), found[-1], found[0]


class Pyramid(torch.nn.Module):
    """Its items differ along two axes, and are set from the last to the first."""

    def forward(self, x):
        count = x.shape[1]
        levels, widths, total = [None] * count, [], torch.zeros(())
        for level in range(count):
            levels[count - 1 - level] = x[:, : level + 1][x[:, level, 0] > 0]
            widths.append(torch.arange(level + 2))
        for level in range(count):
            total = total / 2 + levels[level].sum() + levels[level].shape[1]
        return total, torch.cat(widths, -1)


class Rescales(torch.nn.Module):
    def forward(self, x):
        images, scale, found = x[:, None], x.abs().mean().clamp(0.5, 1.5), []
        while scale > 0.3:
            size = [(n * scale).ceil().int().item() + 1 for n in x.shape[1:]]
            found.append(nn.resize(images, size).flatten())
            scale = scale * 0.5
        return torch.cat(found)


class UsesOnlyASize(torch.nn.Module):
    def forward(self, x):
        kept = x[x > 0] if x.sum() > 0 else torch.zeros(1)
        return torch.arange(kept.shape[0])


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
        Detections,
        UsesOnlyASize,
        *(
            pytest.param(net, marks=pytest.mark.slow)
            for net in (
                InPlace,
                ReadsItsList,
                NestedLoops,
                ComputedIndex,
                ComputedSizes,
                Pyramid,
                Rescales,
            )
        ),
    ],
)
def test_writes_hold_at_other_sizes_and_values(net, tmp_path):
    torch.manual_seed(0)
    model = export(net(), tmp_path, torch.randn(2, 3, 4) + 2, {"x": [1]})
    for length, shift in [(1, 0), (6, 0), (6, 2), (9, -3)]:
        model.assert_matches(net(), torch.randn(3, length, 4) + shift)


class StacksItsFinds(torch.nn.Module):
    def forward(self, x):
        found = []
        for step in x.unbind(1):
            found.append(step[step > -10])
        return torch.stack(found)


@pytest.mark.slow
def test_items_that_turn_out_unequal_fail_to_stack_as_they_do_in_torch(tmp_path):
    x = torch.randn(2, 3, 4)
    model = export(StacksItsFinds(), tmp_path, x, {"x": [1]})
    model.assert_matches(StacksItsFinds(), x)
    x[0, 1, 0] = -20
    with pytest.raises(Exception, match="indices element out of data bounds"):
        model.run(x)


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

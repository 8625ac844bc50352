"""Graphs that ONNX Script's stock optimizer gets wrong."""

import torch

from tests.export.exported import Branches, Function, export


def epsilons(x):
    guarded = (x + 1e-10).log(), (1e-8 + x).log(), x / (x - 1e-9)
    return *guarded, (x * 0.999995 - x) * 1e5, (x / 1.000005 - x) * 1e5


def clips(x):
    pairs = [x.maximum(torch.tensor(low)).minimum(torch.tensor(9.0)) for low in (1.0, 2.0)]
    return x.clamp(0, 1).clamp(2, 3), x.clamp(-2, -1).relu(), *pairs


def added_rows(x):
    return x.index_put((torch.arange(4),), x.cos(), accumulate=True)


def blockwise_product(x):
    return (x.reshape(4, 2, 2) @ x.cos().reshape(4, 2, 2)).reshape(4, 4)


def test_a_rewrite_keeps_the_result(tmp_path):
    net = Branches(*map(Function, (epsilons, clips, added_rows, blockwise_product)))
    model = export(net, tmp_path, torch.ones(4, 4), dynamic_batch=False)
    model.assert_matches(net, torch.tensor([[0, 1e-9 / 3, 1, 4]] * 4))


def test_a_size_plus_a_number_may_be_negative(tmp_path):
    def distance(x):
        size = torch.scalar_tensor(x.shape[0], dtype=torch.int64).reshape(1)
        return (size + torch.tensor([-5])).abs()

    model = export(Function(distance), tmp_path, torch.ones(8))
    assert model.run(torch.ones(2)) == [3]


def test_exactly_neutral_operands_are_dropped(tmp_path):
    net = Function(lambda x: ((x.cos() + 0.0) * 1.0).sin())
    assert export(net, tmp_path, torch.ones(2)).operators == ["Cos", "Sin"]

import torch

from torchport.metrics import AUC


def test_a_weight_counts_as_that_many_copies():
    generator = torch.Generator().manual_seed(0)
    preds, weights = (
        torch.rand(50, generator=generator),
        torch.randint(4, (50,), generator=generator),
    )
    target = torch.rand(50, generator=generator) < preds
    repeated = AUC()(preds.repeat_interleave(weights), target.repeat_interleave(weights))
    assert AUC()(preds, target, weights) == repeated != AUC()(preds, target)


def test_a_prediction_on_a_threshold_is_not_above_it():
    target = torch.tensor([0, 1])
    assert AUC(3)(torch.tensor([0.5, 0.50001]), target) == 1
    assert AUC(3)(torch.tensor([0.4, 0.5]), target) == 0.5


def test_a_nan_is_not_hidden():
    assert AUC()(torch.tensor([0.1, torch.nan]), torch.tensor([0, 1])).isnan()

import lightning
import torch

from tests.recipes.helpers import Plain, fit, modifier, pruner, recipe, zeros
from torchport.recipes import RecipeCallback


class SaveEachEpoch(lightning.Callback):
    def __init__(self, folder):
        self.folder, self.weights = folder, []

    def on_train_epoch_end(self, trainer, pl_module):
        self.weights.append(pl_module.net.fc.weight.detach().clone())
        torch.save(self.weights, self.folder / f"{trainer.global_rank}-of-{trainer.world_size}.pt")


def test_two_processes_share_masks_and_end_each_epoch_as_sparse_as_one(tmp_path):
    text = recipe(
        pruner("[fc.weight]"),
        modifier("TrainableParams", params="[fc.weight]", trainable=False, end_epoch=1),
        modifier("TrainableParams", params="[fc.bias]", trainable=True, start_epoch=1),
    )
    for options in ({}, {"devices": 2, "strategy": "ddp_fork"}):
        module = Plain()
        module.net.fc.bias.requires_grad_(False)
        callbacks = RecipeCallback(text), SaveEachEpoch(tmp_path)
        fit(module, *callbacks, batches=6, max_epochs=3, default_root_dir=tmp_path, **options)
    alone, first, second = (
        torch.load(tmp_path / f"{n}.pt") for n in ("0-of-1", "0-of-2", "1-of-2")
    )
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert list(map(zeros, first)) == list(map(zeros, alone)) == [54, 70, 72]

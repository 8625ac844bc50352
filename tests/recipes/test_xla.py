import lightning
import pytest
import torch
from torch.utils.data import DataLoader

import torchport
from tests.helpers.trainers import make_trainer
from tests.recipes.helpers import Plain, loader, modifier, pruner, recipe
from tests.recipes.recorded import LAST_STEP, Port, Run, batches
from tools.record import _compression_cases as cases
from torchport.recipes import RecipeCallback
from torchport.runtime import XLAAccelerator

pytestmark = pytest.mark.xla


class CountWork(lightning.Callback):
    """What XLA compiles, reads back and leaves to the CPU from batch `first` to batch `last`."""

    def __init__(self, first, last):
        self.first, self.last, self.batches, self.work = first, last, 0, None

    def on_train_batch_start(self, *_):
        from torch_xla.core.xla_model import wait_device_ops
        from torch_xla.debug import metrics

        wait_device_ops()
        if self.batches == self.first:
            metrics.clear_all()
        if self.batches == self.last:
            self.runs = metrics.metric_data("ExecuteTime")[0]
            self.work = [name for name in metrics.counter_names() if name.startswith("aten::")]
            self.work += {"CompileTime", "TransferFromDeviceTime"} & set(metrics.metric_names())
        self.batches += 1


class Classifier(lightning.LightningModule):
    def __init__(self, run):
        super().__init__()
        self.net, self.run = Port(), run
        self.loaded = self.make_optimizer()
        self.report = torchport.load_tf_checkpoint(self.net, run.folder, optimizer=self.loaded)

    def make_optimizer(self):
        return torchport.optim.create(
            self.run.optimizer, self.parameters(), **self.run.optimizer_params
        )

    def configure_optimizers(self):
        optimizer = self.make_optimizer()  # the parameters are new objects on the device
        optimizer.load_state_dict(self.loaded.state_dict())
        return optimizer

    def training_step(self, batch, batch_idx):
        return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])


@pytest.mark.parametrize("name", ["unstructured", "block_4x1"])
def test_sparsity_rises_to_the_originals_masks_with_no_compiling_or_reading(
    fixtures, tmp_path, name
):
    run = Run(fixtures, name, tmp_path)
    module, count = Classifier(run), CountWork(first=3, last=39)
    callback = RecipeCallback(run.recipe, start_from=module.report)
    data = DataLoader(batches(), batch_size=None)
    make_trainer(callback, count, accelerator=XLAAccelerator(), devices=1, max_epochs=99).fit(
        module, data
    )
    assert count.work == []
    assert count.runs >= 36
    for parameter, mask in run.masks(LAST_STEP - 1).items():
        assert torch.equal(module.net.get_parameter(parameter).cpu() != 0, mask)


def test_a_second_fit_masks_the_parameters_that_the_moves_made():
    text = recipe(pruner("__ALL_PRUNABLE__", "GlobalMagnitudePruning", mask_type="block4"))
    on_xla, on_cpu = Plain(), Plain()
    for module, accelerator in ((on_xla, XLAAccelerator), (on_cpu, lambda: "cpu")):
        callback = RecipeCallback(text)
        for _ in range(2):
            make_trainer(callback, accelerator=accelerator(), devices=1, max_epochs=2).fit(
                module, loader()
            )
    assert torch.equal(on_xla.net.fc.weight.cpu() == 0, on_cpu.net.fc.weight == 0)
    torch.testing.assert_close(on_xla.cpu().state_dict(), on_cpu.state_dict(), rtol=0, atol=1e-5)


def test_quantizing_and_distilling_stay_on_the_device_and_follow_the_cpu():
    text = recipe(modifier("Quantization", start_epoch=0), modifier("Distillation", hardness=0.5))
    runs, work = [], CountWork(5, 7)
    for accelerator, more in (("cpu", []), (XLAAccelerator(), [work])):
        callback = RecipeCallback(text, teacher=cases.build(cases.Dense, seed=1))
        fitting = make_trainer(callback, *more, accelerator=accelerator, devices=1, max_epochs=1)
        module = Plain()
        fitting.fit(module, loader(8))
        runs.append(module.net.eval()(torch.ones(1, 8)))
    assert work.work == []
    torch.testing.assert_close(*runs, atol=0.03, rtol=0)

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.helpers.trainers import make_trainer


def modifier(name, **keys):
    return f"  - !{name}Modifier\n" + "".join(f"    {k}: {v}\n" for k, v in keys.items())


def recipe(*modifiers):
    return "modifiers:\n" + "".join(modifiers)


def pruner(params="[fc.weight]", name="GMPruning", **keys):
    defaults = {
        "init_sparsity": 0.1,
        "final_sparsity": 0.75,
        "start_epoch": 0,
        "end_epoch": 3,
        "update_frequency": 0.5,
    }
    return modifier(name, params=params, **defaults | keys)


def zeros(tensor):
    return int((tensor == 0).sum())


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8, 12)
        self.out = nn.Linear(12, 4)

    def forward(self, x):
        return self.out(self.fc(x).tanh())


class Plain(lightning.LightningModule):
    """A LightningModule that knows nothing of torchport."""

    def __init__(self, make_optimizer=None):
        super().__init__()
        torch.manual_seed(0)
        self.net = Net()
        self.make_optimizer = make_optimizer

    def training_step(self, batch, batch_idx):
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        if self.make_optimizer:
            return self.make_optimizer(self.parameters())
        return torch.optim.SGD(self.parameters(), lr=0.2, momentum=0.9)


def loader(batches=4):
    generator = torch.Generator().manual_seed(1)
    x, y = (torch.randn(4 * batches, width, generator=generator) for width in (8, 4))
    return DataLoader(TensorDataset(x, y), batch_size=4)


def fit(module, *callbacks, batches=4, ckpt_path=None, **options):
    fitted = make_trainer(*callbacks, **options)
    fitted.fit(module, loader(batches), ckpt_path=ckpt_path)
    return fitted


class Watch(lightning.Callback):
    """Notes `look(module)` after each batch."""

    def __init__(self, look):
        self.look, self.seen = look, []

    def on_train_batch_end(self, trainer, pl_module, *_):
        self.seen.append(self.look(pl_module))

"""A conditional GAN on the 8x8 digits, with edflow's FrequencyTrainer.

It writes grids of samples, `samples_<step>.png`, in which each column is one digit:

    python examples/edflow_gan.py runs/gan
"""

import argparse
from pathlib import Path

import lightning
import torch
from torch import nn
from torch.nn.functional import one_hot, softplus
from torch.utils.data import DataLoader, StackDataset

from torchport.demo import load_digits
from torchport.trainers import FrequencyTrainer

NOISE, PIXELS, CLASSES, WIDTH = 16, 64, 10, 128


class Conditional(nn.Sequential):
    """A small network that is also told the digit."""

    def __init__(self, inputs, outputs):
        super().__init__(
            nn.Linear(inputs + CLASSES, WIDTH),
            nn.LeakyReLU(0.2),
            nn.Linear(WIDTH, WIDTH),
            nn.LeakyReLU(0.2),
            nn.Linear(WIDTH, outputs),
        )

    def forward(self, x, label):
        return super().forward(torch.cat([x, 3 * one_hot(label, CLASSES)], dim=1))


class Gan(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = Conditional(NOISE, PIXELS)
        self.critic = Conditional(PIXELS, 1)

    def forward(self, label):
        noise = torch.randn(len(label), NOISE, device=label.device)
        return 1.1 * self.generator(noise, label).tanh()  # so that pure black is within reach


class GanTrainer(FrequencyTrainer):
    opt_frequency = {"generator": 1, "critic": 1}

    def make_losses(self, batch):
        real, label, critic = batch["image"], batch["label"], self.model.critic
        fake = self.model(label)

        # As functions, each loss is computed only on its turn, and the samples only when logged.
        def generator_loss():
            return softplus(-critic(fake, label)).mean()

        def critic_loss():
            return (softplus(-critic(real, label)) + softplus(critic(fake, label))).mean()

        self.img_ops["samples"] = self.draw_samples
        return {"generator": generator_loss, "critic": critic_loss}

    def draw_samples(self):
        images = self.model(torch.arange(100, device=self.device) % CLASSES).view(-1, 1, 8, 8)
        framed = nn.functional.pad(images, [1, 1, 1, 1], value=-1)
        return nn.functional.interpolate(framed, scale_factor=6)


def main(folder, steps):
    lightning.seed_everything(0, verbose=False)
    images, labels = map(torch.from_numpy, load_digits())
    digits = StackDataset(image=images.flatten(1) * 2 - 1, label=labels)
    config = {
        "lr": 2e-3,
        "lr_end": 1e-4,
        "num_steps": steps + 1,
        "ckpt_freq": steps,
        "ckpt_keep": 1,
    }

    module = GanTrainer(config, Gan(), root=folder)
    trainer = lightning.Trainer(
        max_epochs=-1, logger=False, enable_checkpointing=False, enable_progress_bar=False
    )
    trainer.fit(module, DataLoader(digits, batch_size=64, shuffle=True))
    print(f"The last samples are in {max(folder.glob('samples_*.png'))}")
    return module.model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, default=Path("runs/gan"))
    parser.add_argument("--steps", type=int, default=4000)
    main(**vars(parser.parse_args()))

"""The runs that a release stored in mid-epoch, and that every later one must finish alike."""

import torch

from tests.helpers.trainers import make_trainer
from tests.helpers.weights import weights

STOPPED_AT = 8


def with_engine(entry, folder, max_steps):
    run = entry.open(folder, dropout=0.2, save_summary_steps=0, log_step_count_steps=0)
    run.train(entry.loader(shuffle=True), max_steps=max_steps, hooks=[entry.recipe()])
    return weights(run.module)


def with_trainer(entry, max_steps, *, resume_from=None, save_to=None):
    trainer = make_trainer(entry.recipe(), max_steps=max_steps)
    module = entry.module(0.2)
    torch.manual_seed(3)
    trainer.fit(module, entry.loader(shuffle=True), ckpt_path=resume_from)
    if save_to is not None:
        trainer.save_checkpoint(save_to)
    return weights(module)

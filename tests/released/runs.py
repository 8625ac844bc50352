"""The runs that a release stored in mid-epoch, and that every later one must finish alike."""

import lightning
import torch

from tests.contract.entry import weights

STOPPED_AT = 8


def with_engine(entry, folder, max_steps):
    run = entry.open(folder, dropout=0.2, save_summary_steps=0, log_step_count_steps=0)
    run.train(entry.loader(shuffle=True), max_steps=max_steps, hooks=[entry.recipe()])
    return weights(run.module)


def with_trainer(entry, max_steps, *, resume_from=None, save_to=None):
    switches = ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"]
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_steps=max_steps,
        callbacks=[entry.recipe()],
        **dict.fromkeys(switches, False),
    )
    module = entry.module(0.2)
    torch.manual_seed(3)
    trainer.fit(module, entry.loader(shuffle=True), ckpt_path=resume_from)
    if save_to is not None:
        trainer.save_checkpoint(save_to)
    return weights(module)

import lightning

_QUIET = ("logger", "enable_progress_bar", "enable_model_summary")


def make_trainer(*callbacks, **options):
    """A stock Trainer on the CPU, which prints and writes nothing unless it is told to."""
    callbacks = [*callbacks, *options.pop("callbacks", ())]
    saves = any(isinstance(each, lightning.pytorch.callbacks.Checkpoint) for each in callbacks)
    defaults = {"accelerator": "cpu", "enable_checkpointing": saves, **dict.fromkeys(_QUIET, False)}
    return lightning.Trainer(callbacks=callbacks, **defaults | options)

from torchport.runtime import StepCallback


class AtStep(StepCallback):
    """Calls `action(trainer, module)` once `step` is complete, or with `before` as it begins.

    Every rank does so, unless `rank` names one.
    """

    def __init__(self, step, action, *, before=False, rank=None):
        self.step, self.action, self.before, self.rank = step, action, before, rank

    def on_step_start(self, trainer, module, step):
        if self.before:
            self._act(trainer, module, step + 1)

    def on_step_end(self, trainer, module, step):
        if not self.before:
            self._act(trainer, module, step)

    def _act(self, trainer, module, step):
        if step == self.step and self.rank in (None, trainer.global_rank):
            self.action(trainer, module)


class Losses(StepCallback):
    """Keeps the loss of each step that has one."""

    def __init__(self):
        self.values = []

    def on_step_end(self, trainer, module, step):
        if module.last_loss is not None:
            self.values.append(module.last_loss.item())

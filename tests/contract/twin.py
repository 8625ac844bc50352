"""A plain LightningModule that computes a front end's losses, and uses none of the runtime."""

import lightning
import torch


def clip(parameters, limit):
    """`clip_grad_norm_` takes no sparse gradients."""
    gradients = [p.grad for p in parameters if p.grad is not None]
    norm = torch.nn.utils.get_total_norm([gradient.to_dense() for gradient in gradients])
    for gradient in gradients:
        gradient.mul_((limit / norm).clamp(max=1))


class Twin(lightning.LightningModule):
    """The usual module: `training_step` returns the loss."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.first_step = inner, inner.global_step

    def configure_optimizers(self):
        return list(self.inner.create_optimizers().values())

    def configure_gradient_clipping(self, optimizer, gradient_clip_val=None, **_):
        if gradient_clip_val:
            clip(self.parameters(), gradient_clip_val)

    def training_step(self, batch, batch_idx):
        (loss,) = self.inner.compute_losses(batch).values()
        self.log("loss", loss, batch_size=1)
        if self.inner.loss_reduction != "sum":
            return loss
        # Lightning averages the batches. That is right only for the penalty, which each one has.
        penalty = self.inner.penalty() if hasattr(self.inner, "penalty") else 0
        return (loss - penalty) * self.trainer.accumulate_grad_batches + penalty

    def on_before_optimizer_step(self, optimizer):
        self.inner.on_before_optimizer_step(optimizer)  # where a translated run clips

    def on_train_batch_start(self, batch, batch_idx):
        self.inner.global_step = self.first_step + self.global_step

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        metrics = self.inner.evaluation_metrics()
        for metric in metrics.values():
            metric.reset()
        means = self.inner.evaluate_batch(batch)
        self.log("val_loss", means["loss"] if means else metrics["loss"].compute(), batch_size=1)


class ManualTwin(Twin):
    """Several optimizers, stepped as Lightning's manual teaches. One more counts the steps."""

    def __init__(self, inner):
        super().__init__(inner)
        self.automatic_optimization = False
        self.clip = None

    def configure_optimizers(self):
        counter = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.0)
        return [*self.inner.named_optimizers.values(), counter]

    def on_train_batch_start(self, batch, batch_idx):
        super().on_train_batch_start(batch, batch_idx)
        for name, rate in self.inner.learning_rates(self.inner.global_step).items():
            self.inner.named_optimizers[name].param_groups[0]["lr"] = rate

    def training_step(self, batch, batch_idx):
        losses, gradients = self.inner.compute_losses(batch), {}
        for name, loss in losses.items():
            parameters = self.inner.named_optimizers[name].param_groups[0]["params"]
            own = torch.autograd.grad(loss, parameters, retain_graph=True, allow_unused=True)
            gradients[name] = dict(zip(parameters, own, strict=True))
        for name, own in gradients.items():
            for parameter, gradient in own.items():
                parameter.grad = gradient
            if self.clip:
                clip(own, self.clip)
            self.inner.named_optimizers[name].step()
        self.optimizers()[-1].step()
        self.inner.global_step += 1
        self.inner.after_step()
        if losses:
            self.log("loss", sum(set(losses.values())), batch_size=1)


def built(entry):
    module = entry.module()
    module.ensure_built(lambda: next(iter(entry.loader())))
    assert module.named_optimizers
    return module


def make_twin(entry, inner=None):
    inner = inner or built(entry)
    return Twin(inner) if inner.automatic_optimization else ManualTwin(inner)


def mixed_with(mixin, module):
    """The module, as if its class had been written with the mixin's hooks."""
    if mixin is not None:
        module.__class__ = type(mixin.__name__, (mixin, type(module)), {})
    return module

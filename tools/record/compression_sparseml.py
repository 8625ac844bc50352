"""Record SparseML 1.7's PyTorch side: the losses and last weights of each compression case."""

from pathlib import Path

import numpy as np
import torch
from _compression_cases import CASES, STEPS_PER_EPOCH, batches, build, make_optimizer, task_loss
from _sparseml import sparseml

FIXTURE = Path(__file__).resolve().parents[2] / "tests/fixtures/recipes/compression.npz"


def record(case):
    network, data = build(case.network), batches(case.network)
    parameters = dict(network.named_parameters())  # quantizing renames them
    optimizer = make_optimizer(network.parameters())
    options = {"distillation_teacher": build(case.network, seed=1)}
    if case.samples_gradients:
        samples = [([x], {}, y) for x, y in data]
        options["grad_sampler"] = {
            "data_loader_builder": lambda _: samples,
            "loss_function": task_loss,
        }
    manager = sparseml("pytorch.optim").ScheduledModifierManager.from_yaml(case.recipe)
    stepper = manager.modify(network, optimizer, STEPS_PER_EPOCH, **options)
    losses = []
    for step, (x, y) in enumerate(data * case.epochs):
        optimizer.zero_grad()
        outputs = network(x)
        loss = manager.loss_update(
            task_loss(outputs, y),
            network,
            optimizer,
            step / STEPS_PER_EPOCH,
            STEPS_PER_EPOCH,
            student_outputs=outputs,
            student_inputs=x,
        )
        loss.backward()
        stepper.step()
        losses.append(loss.item())
    network.eval().apply(torch.quantization.disable_observer)
    outputs = network(data[0][0])
    logits = outputs["logits"] if isinstance(outputs, dict) else outputs
    tensors = {"logits": logits, **parameters}
    return {"losses": np.array(losses), **{n: t.detach().numpy() for n, t in tensors.items()}}


if __name__ == "__main__":
    torch.set_num_threads(1)
    runs = {name: record(case) for name, case in CASES.items()}
    arrays = {f"{name}/{key}": value for name, run in runs.items() for key, value in run.items()}
    np.savez_compressed(FIXTURE, **arrays)

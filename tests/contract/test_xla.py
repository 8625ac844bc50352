"""What every front end promises on XLA, here on its CPU runtime."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from torch.utils.data import DataLoader

import torchport
from tests.contract.entry import BATCH, STEPS
from tests.contract.xla_work import ROWS, Work
from tests.helpers.events import read_events
from tests.helpers.trainers import make_trainer
from tests.helpers.weights import assert_same_weights, weights
from torchport.runtime import Engine, NanLossError, StepCallback, XLAAccelerator
from torchport.runtime.checkpointing.files import list_checkpoints
from torchport_compat.torch_utils.trees import leaves

pytestmark = pytest.mark.xla

RESTLESS_RECIPE = """
modifiers:
  - !LearningRateModifier
    start_epoch: 0
    lr_class: ExponentialLR
    lr_kwargs: {{gamma: 0.9}}
    init_lr: 0.013
  - !GMPruningModifier
    params: ["{pruned}"]
    init_sparsity: 0.05
    final_sparsity: 0.9
    start_epoch: 1
    end_epoch: 18
    update_frequency: 1
    inter_func: linear
"""


def train(entry, folder, accelerator, max_steps=STEPS, hooks=(), dropout=0.0, **settings):
    run = entry.open(folder, dropout, accelerator=accelerator, **settings)
    run.train(entry.input_fn(rows=ROWS), max_steps=max_steps, hooks=[entry.recipe(), *hooks])
    return run


def assert_alike(one, other):
    assert_same_weights(one, other, atol=1e-5)
    assert all(torch.equal(one[name] == 0, other[name] == 0) for name in one)


def test_it_trains_evaluates_predicts_and_exports_as_on_the_cpu(entry, tmp_path, recwarn):
    work = Work()
    on_xla, on_cpu = train(entry, tmp_path, "xla", hooks=[work]), train(entry, None, "cpu")
    assert work.steps[STEPS - 1].runs
    assert_alike(weights(on_xla.module), weights(on_cpu.module))

    data = entry.input_fn(rows=2 * BATCH)
    if entry.evaluates:
        assert on_xla.evaluate(data) == pytest.approx(on_cpu.evaluate(data), abs=1e-5)
    predicted, expected = (
        list(leaves(list(run.predict(data, yield_single_examples=False))))
        for run in (on_xla, on_cpu)
    )
    torch.testing.assert_close(predicted, expected, rtol=0, atol=1e-5)
    assert not [w.message for w in recwarn if "lightning" in w.filename]

    report = on_xla.export(tmp_path / "model.onnx", entry.input_fn(1))
    session, (name,) = onnxruntime.InferenceSession(tmp_path / "model.onnx"), report.inputs
    exported = session.run(None, {name: entry.examples(2 * BATCH)[0][:BATCH].numpy()})
    for got, wanted in zip(exported, predicted[: len(predicted) // 2], strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-5)


def test_steady_steps_compile_nothing_and_only_summaries_read_the_device(entry, tmp_path):
    class Settings(StepCallback):
        rates, masks = {}, {}

        def on_step_start(self, trainer, module, step):
            self.rates[step] = trainer.optimizers[0].param_groups[0]["lr"]

        def summaries(self, step):
            self.masks[step] = recipe.masks
            return {}

    # No other test has these rates and sparsities, so none has left their graphs in the cache.
    text = RESTLESS_RECIPE.format(pruned=entry.pruned)
    recipe, work = torchport.RecipeCallback(text, steps_per_epoch=1), Work()
    config = {"accelerator": "xla", "save_summary_steps": 9, "gradient_clip_val": 0.5}
    data = entry.input_fn(rows=(STEPS + 1) * BATCH)
    Engine(entry.module(0.2), tmp_path, config).train(
        data, max_steps=STEPS, hooks=[recipe, work, Settings()]
    )

    steady = range(10, STEPS)
    assert len({Settings.rates[step - 1] for step in steady}) == len(steady)
    assert all(mask.sum() < Settings.masks[9][name].sum() for name, mask in recipe.masks.items())
    assert [work.steps[step].compiles for step in steady] == [0] * len(steady)
    assert all(work.steps[step].runs for step in steady)
    assert any(step.compiles for step in work.steps.values())

    reading = [step for step, done in work.steps.items() if done.reads]
    assert reading == ([1, 3, 5, 9] if entry.name.startswith("edflow") else [1, 9])
    events = read_events(tmp_path)
    assert len(events.Scalars("sparsity/total")) == len(reading)


def test_resuming_is_exact_with_dropout_and_carries_over_to_the_cpu(entry, tmp_path):
    unbroken = train(entry, None, "xla", 9, dropout=0.2)
    for stop in [3, 9]:
        resumed = train(entry, tmp_path, "xla", stop, dropout=0.2, save_summary_steps=2)
    assert_same_weights(weights(resumed.module), weights(unbroken.module))
    saved = torch.load(list_checkpoints(tmp_path)[9], weights_only=True)
    assert all(leaf.is_cpu for leaf in leaves(saved) if isinstance(leaf, torch.Tensor))
    assert train(entry, tmp_path, "cpu", 11, dropout=0.2).module.global_step == 11


def test_a_stock_trainer_clips_and_accumulates_without_reading(entry, tmp_path):
    def fit(accelerator, clip, *callbacks):
        module = entry.module()
        trainer = make_trainer(
            accelerator=accelerator,
            max_steps=5,
            gradient_clip_val=clip,
            accumulate_grad_batches=2,
            callbacks=list(callbacks),
            default_root_dir=tmp_path,
        )
        trainer.fit(module, DataLoader(entry.input_fn(rows=12 * BATCH)(), batch_size=None))
        return weights(module)

    work, clipped = Work(), fit("cpu", 0.05)
    assert_same_weights(fit(XLAAccelerator(), 0.05, work), clipped, atol=1e-5)
    assert work.steps[4].runs
    assert not work.steps[4].reads
    assert any((w - clipped[name]).abs().max() > 1e-4 for name, w in fit("cpu", None).items())


def test_a_nan_loss_stops_the_run_before_it_is_saved(entry, tmp_path):
    batches = entry.input_fn(rows=ROWS)()
    for leaf in leaves(batches[3]):
        if leaf.is_floating_point():
            leaf.fill_(torch.nan)
    run = entry.open(tmp_path, accelerator="xla", save_checkpoints_steps=3)
    with pytest.raises(NanLossError):
        run.train(lambda: batches, max_steps=STEPS, hooks=[entry.recipe()])
    assert max(list_checkpoints(tmp_path)) == 3


@pytest.fixture(scope="module")
def spmd_runs(tmp_path_factory):
    """SPMD has to be chosen before XLA's first use, so it runs in a process of its own."""
    folder = tmp_path_factory.mktemp("spmd")
    command = [sys.executable, "-m", "tests.contract.xla_spmd", folder]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    return folder


def test_spmd_on_two_devices_equals_one_process_on_the_joined_batch(entry, spmd_runs):
    spmd = torch.load(spmd_runs / f"{entry.name}.pt")
    alone = train(entry, None, "cpu", spmd["steps"], gradient_clip_val=0.05)
    assert_alike(spmd["weights"], weights(alone.module))
    assert spmd["layouts"] == {(BATCH, "{devices=[2,1]0,1}")}
    if entry.evaluates:
        expected = alone.evaluate(entry.input_fn(11, rows=11))
        entry.assert_same_results(spmd["results"], expected)

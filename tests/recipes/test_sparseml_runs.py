"""What holds for every modifier that was recorded from SparseML's PyTorch side."""

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import torchport
from tests.helpers.callbacks import Losses
from tests.helpers.trainers import make_trainer
from tests.recipes import compression
from tests.recipes.compression import BatchLosses, Student, front, loader, options
from tools.record._compression_cases import (
    CASES,
    QUANTIZATION,
    STEPS_PER_EPOCH,
    WITH_OPTIONS,
    batches,
    build,
)
from torchport.recipes import RecipeCallback, load_recipe

ONE_OF_EACH = [
    "legacy",
    "scheme_channels",
    "distillation_span",
    "two_of_four",
    "acdc",
    "obs",
    "mfac",
]


@pytest.mark.parametrize("name", sorted(CASES.keys() - WITH_OPTIONS.keys()))
def test_the_native_form_follows_sparsemls_losses_to_its_masks(name):
    original = load_recipe(CASES[name].recipe)
    native = load_recipe(original.to_yaml())
    assert native == original
    compression.assert_as_recorded(name, *compression.run_plain(CASES[name], recipe=native))


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_an_estimator_follows_them_too_and_resumes_exactly_at_any_step(name, tmp_path):
    case, losses = CASES[name], Losses()
    data, last = batches(case.network), case.epochs * STEPS_PER_EPOCH
    whole = torchport.Estimator(front(case)).train(data, [losses], max_steps=last).module
    compression.assert_as_recorded(name, whole.model, losses.values)
    for step in (4, 5, 7, 8, 9, 13, 16, 17, last):
        resumed = torchport.Estimator(front(case), tmp_path).train(data, max_steps=step).module
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_plain_module_resumes_exactly_and_validation_leaves_no_trace(name, tmp_path):
    case = CASES[name]
    saving = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    net, losses = compression.run_plain(case, saving, validates=True, enable_checkpointing=True)
    compression.assert_as_recorded(name, net, losses)
    for epoch in (0, 1, 3):
        module, rest = Student(build(case.network, seed=5)), BatchLosses()
        resuming = make_trainer(
            RecipeCallback(case.recipe, **options(case)), rest, max_epochs=case.epochs
        )
        resuming.fit(module, loader(case.network), ckpt_path=tmp_path / f"epoch={epoch}.ckpt")
        assert rest.seen == losses[(epoch + 1) * STEPS_PER_EPOCH :]
        torch.testing.assert_close(module.net.state_dict(), net.state_dict(), rtol=0, atol=0)


class SaveState(lightning.Callback):
    def __init__(self, folder):
        self.folder, self.states = folder, []

    def on_train_batch_end(self, trainer, pl_module, *_):
        state = pl_module.state_dict()
        self.states.append({k: v.clone() for k, v in state.items() if "running" not in k})

    def on_train_end(self, trainer, pl_module):
        torch.save(self.states, self.folder / f"{trainer.global_rank}.pt")


@pytest.mark.parametrize("name", ONE_OF_EACH)
@pytest.mark.parametrize("is_plain", [True, False])
@pytest.mark.slow
def test_ranks_stay_equal(name, is_plain, tmp_path):
    case, callbacks = CASES[name], [SaveState(tmp_path)]
    module = Student(build(case.network)) if is_plain else front(case)
    if is_plain:
        callbacks.append(RecipeCallback(case.recipe, **options(case)))
    ranks = make_trainer(*callbacks, devices=2, strategy="ddp_fork", max_epochs=case.epochs)
    ranks.fit(module, loader(case.network, batch_size=4))
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert len(first) == case.epochs * STEPS_PER_EPOCH
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    if name in QUANTIZATION:
        ranges = [value for key, value in first[-1].items() if key.endswith(".high")]
        assert len(ranges) > 10
        assert all(value.isfinite().all() for value in ranges)

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from tests.helpers.trainers import make_trainer
from tests.helpers.weights import assert_same_weights
from tests.runtime.toy import Augmented, Toy, TwoOptimizers, data, numbered
from torchport.runtime import Engine, array_input_fn
from torchport_compat.errors import TorchportWarning


class PlainStream(IterableDataset):
    """Lightning reads such a loader ahead, so only an Engine can resume one that draws numbers."""

    def __iter__(self):
        return zip(*data(), strict=True)


LOADERS = {
    "shuffled": lambda: DataLoader(Augmented(), 4, shuffle=True),
    "own generator": lambda: DataLoader(
        Augmented(), 4, shuffle=True, generator=torch.Generator().manual_seed(1)
    ),
    "no length": lambda: DataLoader(PlainStream(), 4),
    "arrays": lambda: array_input_fn(*data(), batch_size=4, shuffle=True, seed=2),
}


def fit(loader, ckpt_path=None, validate=False, **options):
    lightning.seed_everything(99 if ckpt_path else 0, verbose=False)
    module, running = Toy(dropout=0.3), make_trainer(**options)
    if ckpt_path:
        torch.manual_seed(99)
    validation = DataLoader(TensorDataset(*data()), 8) if validate else None
    running.fit(module, loader(), validation, ckpt_path=ckpt_path)
    return module, running


@pytest.mark.parametrize("loader", LOADERS.values(), ids=LOADERS)
@pytest.mark.parametrize("limit", [{"max_steps": 18}, {"max_epochs": 3}], ids=["steps", "epochs"])
def test_every_periodic_checkpoint_resumes_exactly(loader, limit, tmp_path):
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1)
    unbroken, _ = fit(loader, validate=True, callbacks=[saver], **limit)
    for step in [2, 6, 8, 12]:
        resumed, running = fit(loader, tmp_path / f"step={step}.ckpt", validate=True, **limit)
        assert running.global_step == 18
        assert resumed.seen == unbroken.seen[step:]
        assert_same_weights(resumed, unbroken)


@pytest.mark.parametrize("loader", LOADERS.values(), ids=LOADERS)
def test_a_chain_of_stops_resumes_exactly(loader, tmp_path):
    unbroken, path = fit(loader, max_steps=15)[0], None
    for stop in [2, 4, 6, 8, 9, 15]:
        module, running = fit(loader, path, max_steps=stop)
        running.save_checkpoint(path := tmp_path / f"{stop}.ckpt")
    assert_same_weights(module, unbroken)


def test_checkpoints_pass_between_an_engine_and_a_stock_trainer(tmp_path):
    unbroken, last = Toy(), Toy()
    Engine(unbroken).train(numbered, steps=9)
    Engine(Toy(), tmp_path).train(numbered, steps=2)
    running = make_trainer(max_steps=4)
    running.fit(Toy(), DataLoader(numbered(), None), ckpt_path=tmp_path / "torchport-2.ckpt")
    running.save_checkpoint(tmp_path / "torchport-4.ckpt")
    Engine(last, tmp_path).train(numbered, max_steps=9)
    assert last.seen == [4, 5, 0, 1, 2]
    assert_same_weights(last, unbroken)


def test_six_steps_with_two_optimizers_are_six_batches():
    module, running = TwoOptimizers(), make_trainer(max_steps=6)
    running.fit(module, DataLoader(numbered(20), None))
    assert module.seen == [0, 1, 2, 3, 4, 5]
    assert running.global_step == module.global_step == 6


@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_the_trainers_clipping_and_accumulation_apply(algorithm):
    x, y = data(7)
    module = Toy(optimizer="GradientDescentOptimizer", rate=1.0)
    running = make_trainer(
        max_epochs=1,
        accumulate_grad_batches=3,
        gradient_clip_val=0.1,
        gradient_clip_algorithm=algorithm,
    )
    running.fit(module, DataLoader(TensorDataset(x, y), 4))
    assert (running.gradient_clip_val, running.accumulate_grad_batches) == (0.1, 3)

    expected = Toy()
    expected.evaluate_batch((x, y))["loss"].backward()
    getattr(torch.nn.utils, f"clip_grad_{algorithm}_")(expected.parameters(), 0.1)
    torch.optim.SGD(expected.parameters(), lr=1.0).step()
    assert_same_weights(module, expected, atol=1e-6)


def test_validate_test_and_predict():
    module, (x, y) = Toy(dropout=0.5), data()
    loader = DataLoader(TensorDataset(x, y), 5)
    (validated,) = make_trainer().validate(module, loader, verbose=False)
    (tested,) = make_trainer().test(module, loader, verbose=False)
    predicted = torch.cat(make_trainer().predict(module, loader))
    assert validated["val_label"] == tested["test_label"] == pytest.approx(y.mean().item())
    torch.testing.assert_close(predicted, module.eval()(x))


def test_build_gets_its_batch_after_the_transfer_hooks():
    class Named(lightning.LightningDataModule):
        def train_dataloader(self):
            return torch.utils.data.DataLoader(range(4), 2)

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return data(len(batch))

    class Lazy(Toy):
        def build(self, batch):
            self.width = batch[0].shape[1]

    module = Lazy()
    make_trainer(max_steps=1).fit(module, datamodule=Named())
    assert module.width == 3


def test_a_new_trainer_whose_limit_is_reached_takes_that_many_more_steps():
    module = fit(LOADERS["arrays"], max_steps=8)[0]
    with pytest.warns(TorchportWarning, match="taken as 3 more steps"):
        (running := make_trainer(max_steps=3)).fit(module, LOADERS["arrays"]())
    running.fit(module, LOADERS["arrays"]())
    assert module.global_step == 11


def test_arrays_validate_test_and_predict():
    module, arrays = Toy(), array_input_fn(*data(), 8)
    make_trainer(max_epochs=1).fit(module, arrays, arrays)
    (tested,) = make_trainer().test(module, arrays, verbose=False)
    assert tested["test_label"] == pytest.approx(data()[1].mean().item())
    torch.testing.assert_close(torch.cat(make_trainer().predict(module, arrays)), module(data()[0]))


def test_validation_within_a_step_leaves_the_random_state_alone():
    options = {"max_steps": 6, "accumulate_grad_batches": 2, "val_check_interval": 3}
    validated, _ = fit(LOADERS["shuffled"], validate=True, **options)
    assert_same_weights(validated, fit(LOADERS["shuffled"], **options)[0])


@pytest.mark.parametrize("fused", [False, True])
def test_clipping_sees_gradients_without_the_scalers_factor(fused):
    class Scaled(Toy):
        def create_optimizers(self):
            return {"all": torch.optim.SGD(self.parameters(), lr=1.0, fused=fused)}

    module = Scaled()
    scaler = torch.amp.GradScaler("cpu", init_scale=64)
    precision = lightning.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler)
    make_trainer(max_steps=1, plugins=precision, gradient_clip_val=0.1).fit(
        module, array_input_fn(*data())
    )
    moves = [a - b for a, b in zip(module.parameters(), Toy().parameters(), strict=True)]
    assert torch.nn.utils.get_total_norm(moves).item() == pytest.approx(0.1, rel=1e-3)

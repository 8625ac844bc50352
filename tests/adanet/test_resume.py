"""A search gives the same ensemble however it is interrupted or spread over processes."""

import json
import random
import subprocess
import sys

import pytest
import torch
from lightning import Callback
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.adanet.searches import (
    ADAM,
    HELD_OUT,
    Built,
    Net,
    X,
    Y,
    assert_same_ensemble,
    batches,
    dnn,
    search,
)
from tests.helpers.trainers import make_trainer
from torchport import RunConfig, adanet
from torchport.runtime import StepCallback
from torchport.runtime.checkpointing.files import read_checkpoint, write_checkpoint
from torchport_compat.errors import CheckpointError


class RandomSearch(adanet.Generator):
    """Draws its widths and weights from the global generators, and reads trained weights."""

    def generate_candidates(self, previous, iteration_number, previous_reports, all_reports):
        bonus = int(1000 * previous.weighted_subnetworks[-1].weight) % 5 if previous else 0
        widths = random.sample(range(3 + bonus, 12), 2)
        return [Built(f"width_{n}", lambda n=n: self.network(n), ADAM) for n in widths]

    @staticmethod
    def network(width):
        layers = nn.Linear(6, width), nn.BatchNorm1d(width), nn.Dropout(0.2), nn.Linear(width, 3)
        return Net(nn.Sequential(*layers))


def noisy_search(folder, seed=0, **options):
    torch.manual_seed(seed)
    return search(
        folder,
        RandomSearch(),
        steps=5,
        ensemblers=[adanet.ComplexityRegularizedEnsembler(ADAM, adanet_lambda=0.01)],
        evaluator=adanet.Evaluator(batches(HELD_OUT)),
        force_grow=True,
        replicate_ensemble_in_training=True,
        **options,
    )


def shuffled():
    return DataLoader(TensorDataset(X[:64], Y[:64]), batch_size=16, shuffle=True)


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    return noisy_search(tmp_path_factory.mktemp("straight")).train(shuffled, max_steps=15)


def test_turns_of_training_and_evaluation_give_the_ensemble_of_one_call(straight, tmp_path):
    estimator = noisy_search(tmp_path)
    with pytest.warns(UserWarning, match="holds no checkpoint"):
        assert estimator.evaluate(batches(HELD_OUT))["global_step"] == 0
    for steps in (2, 3, 1, 7, 2):
        estimator.train(shuffled, steps=steps).evaluate(batches(HELD_OUT))
        torch.rand(3)
    assert len(estimator.ensemble().subnetworks) == 3
    assert_same_ensemble(estimator, straight)


def test_a_new_estimator_carries_on_from_any_step(straight, tmp_path):
    for turn, step in enumerate((3, 5, 6, 10, 14, 15)):
        estimator = noisy_search(tmp_path, seed=turn).train(shuffled, max_steps=step)
    assert_same_ensemble(estimator, straight)
    for name in (f"architecture-{number}.json" for number in range(3)):
        assert (tmp_path / name).read_text() == (straight.model_dir / name).read_text()


class Crash(Callback):
    def __init__(self, step):
        self.step = step

    def on_train_end(self, trainer, module):
        if module.global_step == self.step:
            raise RuntimeError("power cut")


def test_a_crash_between_the_last_step_and_the_verdict_loses_nothing(straight, tmp_path):
    config = RunConfig(save_checkpoints_steps=5)
    estimator = noisy_search(tmp_path, config=config)
    for step in (10, 15):
        with pytest.raises(RuntimeError, match="power cut"):
            estimator.train(shuffled, [Crash(step)], max_steps=15)
        assert not (tmp_path / f"architecture-{step // 5 - 1}.json").exists()
    assert_same_ensemble(noisy_search(tmp_path).train(shuffled, max_steps=15), straight)
    assert (tmp_path / "architecture-2.json").exists()


def test_an_estimator_follows_another_that_trains_in_its_folder(tmp_path):
    watcher, trainer = search(tmp_path), search(tmp_path)
    for step in (2, 9):
        trainer.train(batches(), max_steps=step)
        assert watcher.evaluate(batches(HELD_OUT)) == trainer.evaluate(batches(HELD_OUT))
    earlier = watcher.evaluate(batches(HELD_OUT), checkpoint_path=tmp_path / "torchport-4.ckpt")
    assert (earlier["global_step"], earlier["iteration"]) == (4, 0)
    assert watcher.latest_checkpoint().name == "torchport-9.ckpt"


def test_the_data_position_carries_across_iterations_and_calls(tmp_path):
    seen = []

    class Spy(Net):
        def forward(self, features):
            if self.training:
                seen.append(int(features[0, 0]))
            return super().forward(features)

    data = [(torch.full((2, 6), float(index)), Y[:2]) for index in range(6)]
    generator = adanet.SimpleGenerator([Built("spy", lambda: Spy(nn.Linear(6, 3)))])
    search(tmp_path, generator, steps=3).train(data, steps=2)
    estimator = search(tmp_path, generator, steps=3).train(data)
    assert seen == [0, 1, 2, 3, 4, 5]
    estimator.train(iter(data), steps=5)  # an input that can be read only once
    assert seen[6:] == [0, 1, 2, 3, 4]


class Averages(StepCallback):
    def __init__(self, folder):
        self.folder = folder

    def on_train_end(self, trainer, module):
        path = self.folder / f"{module.number}-{trainer.global_rank}.json"
        path.write_text(json.dumps([module.best.name, module.moving_averages()]))


@pytest.mark.parametrize("config", [{"devices": 2}, {"accumulate_grad_batches": 2}])
def test_two_processes_or_two_accumulated_batches_equal_one_of_twice_the_size(config, tmp_path):
    rows = slice(0, 40)  # the last round has a batch for only one of them
    options = {"evaluator": adanet.Evaluator(batches(HELD_OUT, batch_size=7)), "force_grow": True}
    one = search(**options).train(batches(rows), max_steps=8)
    two = search(tmp_path, config=config, **options)
    two.train(batches(rows, batch_size=8), [Averages(tmp_path)], max_steps=8)
    assert_same_ensemble(one, two, atol=1e-5)
    ranks = [json.loads(path.read_text()) for path in tmp_path.glob("1-*.json")]
    assert ranks == [ranks[0]] * config.get("devices", 1)
    assert ranks[0][1] == pytest.approx(one.module.moving_averages(), abs=1e-5)


def test_all_ranks_under_torchrun_grow_the_same_ensemble(tmp_path, request):
    script = tmp_path / "script.py"
    script.write_text(
        "import os, sys, torch\n"
        f"sys.path.insert(0, {str(request.config.rootpath)!r})\n"
        "from tests.adanet.test_resume import noisy_search, shuffled\n"
        "rank = int(os.environ['RANK'])\n"
        "estimator = noisy_search('run', seed=rank, config={'devices': 2})\n"
        "estimator.train(shuffled, steps=7).train(shuffled, steps=8)\n"
        "torch.save(estimator.ensemble().state_dict(), f'{rank}.pt')\n"
    )
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    subprocess.run(
        [sys.executable, *launcher, "--nproc-per-node=2", script], cwd=tmp_path, check=True
    )
    rebuilt = noisy_search(tmp_path / "run").ensemble().state_dict()
    for rank in range(2):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), rebuilt, rtol=0, atol=0)


def test_a_stock_trainer_runs_and_resumes_iterations(tmp_path):
    settings = search(force_grow=True).search
    loader = DataLoader(TensorDataset(X[:64], Y[:64]), batch_size=16)

    def fit(module, **options):
        trainer = make_trainer(max_steps=options.pop("to", 99))
        trainer.fit(module, loader, **options)
        return trainer

    first = adanet.Iteration(settings)
    fit(first)
    fit(first.following(), to=6).save_checkpoint(tmp_path / "second.ckpt")
    second = adanet.Iteration(settings)
    fit(second, ckpt_path=tmp_path / "second.ckpt")
    expected = search(force_grow=True).train(loader, max_steps=8).ensemble()
    assert second.global_step == 8
    torch.testing.assert_close(second.best.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_a_folder_that_does_not_fit_is_refused_and_left_alone(tmp_path):
    path = search(tmp_path).train(batches(), max_steps=6).latest_checkpoint()
    before = path.read_bytes()
    for generator, message in [
        (dnn(initial_num_layers=4), "the generator offers"),
        (dnn(layer_size=9), "does not fit"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            search(tmp_path, generator).train(batches(), steps=1)
    assert path.read_bytes() == before
    checkpoint = read_checkpoint(path)
    checkpoint["adanet"]["format_version"] += 1
    write_checkpoint(checkpoint, path)
    with pytest.raises(CheckpointError, match="Upgrade torchport"):
        search(tmp_path).ensemble()

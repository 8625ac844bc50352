"""A call leaves the process as it found it."""

import platform
import subprocess
import sys

import lightning
import pytest

from tests.helpers.process import process_state
from tests.helpers.trainers import make_trainer
from tests.runtime.toy import Toy, data
from torchport.runtime import Engine, NanLossError, RunConfig, allocator, array_input_fn

INPUT = array_input_fn(*data(), 4, shuffle=True)

needs_glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it concerns glibc")


def settings():
    """A stock Trainer draws from the caller's generators, as it does for any module."""
    return {name: value for name, value in process_state().items() if "generator" not in name}


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("seed", [None, 3])
def test_an_engine(devices, seed, tmp_path):
    Engine(Toy(), config=RunConfig(devices=devices)).train(INPUT)  # for what is imported on use
    engine = Engine(Toy(dropout=0.5), tmp_path, RunConfig(devices=devices, seed=seed, threads=1))
    before = process_state()
    engine.train(INPUT, steps=3)
    engine.evaluate(INPUT)
    list(engine.predict(INPUT))
    assert process_state() == before


def test_a_stock_trainer_whether_it_ends_or_fails():
    make_trainer(max_steps=1).fit(Toy(), INPUT)
    before = settings()
    make_trainer(max_steps=2).fit(Toy(), INPUT)
    with pytest.raises(NanLossError):
        make_trainer(max_steps=9).fit(Toy(optimizer="sgd", rate=1e30), INPUT)
    assert settings() == before


def test_a_dataloader_hook_that_raises():
    class Missing(lightning.LightningDataModule):
        def train_dataloader(self):
            raise FileNotFoundError

    before = settings()["loaders"]
    with pytest.raises(FileNotFoundError):
        make_trainer(max_steps=1).fit(Toy(), Missing())
    assert settings()["loaders"] == before


@needs_glibc
@pytest.mark.parametrize("asked", [False, True])
def test_the_allocator_is_tuned_only_on_request(asked, monkeypatch):
    settings = []
    monkeypatch.setattr(allocator._libc(), "mallopt", lambda *setting: settings.append(setting))
    Engine(Toy(), config=RunConfig(keep_freed_memory=asked)).train(INPUT, steps=1)
    assert bool(settings) == asked


HEAP_SCRIPT = """
import resource, statistics, torch
from tests.runtime.toy import Toy, data
from torchport.runtime import Engine, array_input_fn

def faults_of_a_step():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    torch.ones(40 * 2**18)  # larger than glibc would ever keep in its heap
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

class Large(Toy):
    def after_step(self):
        faults.append(faults_of_a_step())

faults = []
Engine(Large()).train(array_input_fn(*data(), 4), steps=32)
# Now and then the tensor moves to a part of the reserve that no step has touched yet.
print(faults[0], statistics.median_high(faults[8:]), min(faults_of_a_step() for _ in range(3)))
"""


@needs_glibc
@pytest.mark.slow
def test_steps_reuse_their_pages_until_the_call_ends():
    done = subprocess.run([sys.executable, "-c", HEAP_SCRIPT], capture_output=True, check=True)
    first, usual, afterwards = map(int, done.stdout.split())
    if first < 1000:
        pytest.skip("this system gives huge pages, which are few to fault in")
    assert usual < first / 10 < afterwards

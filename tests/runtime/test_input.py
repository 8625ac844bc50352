from itertools import count

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, TensorDataset

from tests.helpers.weights import assert_same_weights
from tests.runtime.toy import Augmented, Batches, Toy, data, numbered
from torchport.runtime import Engine, RunConfig, array_input_fn
from torchport_compat.errors import ConfigError, TorchportWarning


class Stream(IterableDataset):
    def __iter__(self):
        return (Augmented()[row] for row in range(22))


def endless():
    return ((torch.randn(4, 3), np.random.randn(4, 1)) for _ in count())


INPUTS = {
    "arrays": lambda: array_input_fn(*data(), batch_size=4, shuffle=True),
    "list": numbered,
    "endless generator": endless,
    "shuffled loader": lambda: DataLoader(Augmented(), 4, shuffle=True),
    "loader with its own generator": lambda: DataLoader(
        Augmented(), 4, shuffle=True, generator=torch.Generator().manual_seed(1)
    ),
    "loader with workers": lambda: DataLoader(Augmented(), 4, shuffle=True, num_workers=2),
    "iterable dataset": lambda: DataLoader(Stream(), 4),
}


@pytest.mark.parametrize("input_fn", INPUTS.values(), ids=INPUTS)
@pytest.mark.parametrize("new_process", [False, True])
def test_a_run_in_pieces_equals_an_unbroken_one(input_fn, new_process, tmp_path):
    config = RunConfig(seed=3)
    unbroken = Toy(dropout=0.3)
    Engine(unbroken, None, config).train(input_fn, max_steps=15)
    engine = Engine(Toy(dropout=0.3), tmp_path, config)
    for stop in [2, 6, 9, 15]:
        if new_process:
            engine = Engine(Toy(dropout=0.3), tmp_path, config)
        torch.manual_seed(stop)
        engine.train(input_fn, max_steps=stop)
        engine.evaluate(input_fn, steps=1)
    assert_same_weights(engine.module, unbroken)


def test_resuming_returns_to_the_place_in_the_input(tmp_path):
    Engine(Toy(), tmp_path).train(numbered, steps=2)
    resumed = Toy()
    Engine(resumed, tmp_path).train(numbered)
    assert resumed.seen == [2, 3, 4, 5]


def test_another_input_starts_at_its_top(tmp_path):
    Engine(Toy(), tmp_path).train(numbered, steps=2)
    resumed = Toy()
    Engine(resumed, tmp_path).train(lambda: numbered()[2:], steps=2)
    assert resumed.seen == [2, 3]


def test_resume_input_can_be_turned_off(tmp_path):
    Engine(Toy(), tmp_path).train(numbered, steps=2)
    resumed = Toy()
    Engine(resumed, tmp_path, {"resume_input": False}).train(numbered, steps=2)
    assert resumed.seen == [0, 1]


def test_one_iterator_serves_several_calls_and_loses_no_batch():
    engine, batches = Engine(Toy()), iter(numbered())
    for _ in range(3):
        engine.train(batches, steps=2)
    assert engine.module.seen == [0, 1, 2, 3, 4, 5]
    with pytest.raises(ConfigError, match="used up"):
        engine.train(batches, steps=1)


def test_limits():
    engine = Engine(Toy())
    engine.train(lambda: iter(numbered(3)), steps=4)
    engine.train(lambda: iter(numbered(3)), max_steps=4)
    engine.train(lambda: iter(numbered(3)), epochs=2)
    assert engine.module.seen == [0, 1, 2] * 3
    assert engine.module.global_step == 9


def test_steps_that_share_an_iteration_equal_those_that_do_not():
    quick, watched, hook = Toy(dropout=0.3), Toy(dropout=0.3), Batches()
    Engine(quick, None, {"seed": 0}).train(INPUTS["arrays"], steps=14)
    Engine(watched, None, {"seed": 0}).train(INPUTS["arrays"], steps=14, hooks=[hook])
    assert hook.steps == list(range(1, 15))
    assert_same_weights(quick, watched)


@pytest.mark.parametrize(
    "loader",
    [
        lambda rows: DataLoader(rows, 1, shuffle=True, generator=torch.Generator().manual_seed(5)),
        lambda rows: DataLoader(rows, 1, sampler=DistributedSampler(rows, 1, 0, shuffle=False)),
    ],
)
def test_a_loader_keeps_the_order_that_it_has_by_itself(loader):
    rows, module = TensorDataset(*data(5)), Toy()
    Engine(module).train(loader(rows), epochs=2)
    own = loader(rows)
    assert module.seen == [x[0, 0].item() for _ in range(2) for x, _ in own]


def test_each_pass_is_shuffled_anew_and_holds_every_row():
    module = Toy()
    Engine(module).train(array_input_fn(*data(), batch_size=1, shuffle=True, seed=0), epochs=2)
    assert module.seen[:22] != module.seen[22:]
    assert sorted(module.seen[:22]) == sorted(module.seen[22:]) == sorted(data()[0][:, 0].tolist())


def test_arrays_nest_and_take_torchs_dtype():
    features = {"a": np.arange(5.0)[::-1], "text": np.array(list("vwxyz"))}
    (first, labels), (last, _) = array_input_fn(features, [1, 2, 3, 4, 5], batch_size=3)()
    assert first["a"].dtype == torch.float32
    assert first["a"].tolist() == [4, 3, 2]
    assert labels.tolist() == [1, 2, 3]
    assert last["text"].tolist() == ["y", "z"]


def test_a_model_that_works_in_place_cannot_spoil_the_arrays():
    input_fn = array_input_fn(torch.ones(4), batch_size=4)
    next(iter(input_fn())).zero_()
    assert next(iter(input_fn())).tolist() == [1, 1, 1, 1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: array_input_fn(np.zeros(4), np.zeros(5)), r"same number of rows.*\[4, 5\]"),
        (lambda: array_input_fn(np.zeros(4), batch_size=0), "batch_size"),
        (lambda: Engine(Toy()).train(data), "iterable of batches"),
        (lambda: Engine(Toy()).train(list), "no batches"),
        (lambda: Engine(Toy()).evaluate(list), "no examples"),
        (lambda: Engine(Toy()).train(numbered, steps=1, max_steps=1), "not both"),
        (lambda: Engine(Toy()).train(numbered, hooks=[print]), "lightning.Callback"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ConfigError, match=message):
        call()


class Logged(Dataset):
    """Augments with a generator of its own, as albumentations does."""

    def __init__(self):
        self.generator, self.reads = np.random.default_rng(), []

    def __len__(self):
        return 6

    def __getitem__(self, row):
        self.reads.append(row)
        return torch.tensor([row, self.generator.random(), 0]), torch.zeros(1)


def test_augmenting_at_random_does_not_make_it_another_input():
    engine, loader = Engine(Toy()), DataLoader(Logged())
    for _ in range(3):
        engine.train(loader, steps=2)
    assert engine.module.seen == [0, 1, 2, 3, 4, 5]


def test_evaluation_reads_each_example_once():
    dataset = Logged()
    Engine(Toy()).evaluate(DataLoader(dataset, 4))
    assert dataset.reads == [0, 1, 2, 3, 4, 5]


def test_an_input_that_shards_itself_gets_a_warning():
    with pytest.warns(TorchportWarning, match="shards itself"):
        Engine(Toy(), None, {"devices": 2}).train(
            lambda: iter(numbered()[torch.distributed.get_rank() :: 2]), steps=1
        )

"""`tfrecord_input_fn` and `TFRecordData`: order, sharding, resuming and memory."""

import tracemalloc
from itertools import islice

import lightning
import numpy as np
import pytest
import torch
import yaml

import torchport
from tests.helpers.trainers import make_trainer
from tests.helpers.weights import assert_same_weights
from torchport import data
from torchport.data.shuffling import permute
from torchport.runtime.distributed.collectives import gather_objects
from torchport.runtime.distributed.fork_launcher import forked_ranks
from torchport_compat.errors import ConfigError
from torchport_compat.records.index import RecordIndex

COUNT = 203
SPEC = {"n": data.FixedLenFeature([], "int64"), "x": data.FixedLenFeature([2], "float32")}


def write(folder, compression=""):
    records = [data.serialize_example({"n": n, "x": [n / 99, n % 3 - 1.0]}) for n in range(COUNT)]
    for number, part in enumerate([records[:90], [], records[90:91], records[91:]]):
        data.write_tfrecords(folder / f"train-{number}", part, compression)
    return str(folder / "train-*")


@pytest.fixture(params=["", "GZIP"])
def pattern(request, tmp_path):
    return write(tmp_path, request.param)


def numbers(batches):
    return [batch["n"].tolist() for batch in batches]


def noisy(batch):
    noise = np.random.rand() + torch.rand(()).item()
    return batch["x"] + np.float32(noise), batch["n"] % 3


def test_unshuffled_batches_follow_the_files(pattern):
    assert sum(numbers(data.tfrecord_input_fn(pattern, SPEC, batch_size=8)), []) == [*range(COUNT)]  # noqa: RUF017
    batches = list(data.tfrecord_input_fn(pattern, SPEC, "n", 8, drop_last=True)())
    assert [(list(x), len(y)) for x, y in batches] == [(["x"], 8)] * 25


@pytest.mark.parametrize("buffer", [1, 30, None])
def test_each_epoch_has_every_record_once_in_an_order_that_the_seed_fixes(pattern, buffer):
    def epochs(seed, batch_size=8):
        source = data.tfrecord_input_fn(
            pattern, SPEC, None, batch_size, shuffle=True, seed=seed, shuffle_buffer_size=buffer
        )
        return [np.concatenate(numbers(source)).tolist() for _ in range(3)]

    orders = epochs(0)
    assert [sorted(order) for order in orders] == [list(range(COUNT))] * 3
    assert len({tuple(order) for order in orders}) > 1
    assert epochs(0, batch_size=50) == orders != epochs(1)


def test_a_sorted_file_is_well_mixed_through_a_small_buffer(tmp_path):
    data.write_tfrecords(tmp_path / "f", (n.to_bytes(4, "little") for n in range(30_001)))
    options = {"shuffle": True, "seed": 0, "shuffle_buffer_size": 2048}
    decode = lambda records: data.decode_raw(records, "int32")[:, 0]  # noqa: E731
    order = torch.cat(list(data.tfrecord_input_fn(tmp_path / "f", map_fn=decode, **options)))
    assert order.sort().values.tolist() == list(range(30_001))
    late = (order[:30_000] > 15_000).float().view(-1, 250).mean(1)
    assert 0.35 < late.min() < late.max() < 0.65


@pytest.mark.parametrize("size", [1, 2, 16, 17, 1000])
def test_the_permutation_is_one(size):
    assert sorted(permute(np.arange(size), size, 3)) == list(range(size))


def test_ranks_share_out_the_batches_from_any_position(pattern):
    source = data.tfrecord_input_fn(pattern, SPEC, None, 8, shuffle=True, shuffle_buffer_size=30)
    epoch = source.open_epoch(0, seed=5)
    whole = numbers(shard.batch for shard in epoch.shards(0, 0, 1))
    for start in (0, 7, 25):
        for rank in range(3):
            shards = list(epoch.shards(start, rank, 3))
            assert numbers(s.batch for s in shards if not s.is_filler) == whole[start + rank :: 3]
            assert [s.is_last for s in shards] == [False] * (len(shards) - 1) + [True]


def test_a_rank_that_resumes_reads_only_its_own_remaining_records(tmp_path, monkeypatch):
    source = data.tfrecord_input_fn(write(tmp_path), SPEC, None, 8, shuffle=True)
    read, original = [], RecordIndex.read
    monkeypatch.setattr(RecordIndex, "read", lambda s, n: read.extend(n) or original(s, n))
    own = numbers(shard.batch for shard in source.open_epoch(0).shards(20, 1, 2))
    assert read == np.concatenate(own).tolist()
    assert len(read) == 19


def test_workers_change_neither_the_batches_nor_the_callers_generators(pattern):
    before = torch.get_rng_state(), np.random.get_state()[1]
    alone, helped = (
        list(data.tfrecord_input_fn(pattern, SPEC, None, 32, seed=0, map_fn=noisy, num_workers=n))
        for n in (0, 2)
    )
    torch.testing.assert_close(alone, helped, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), before[0])
    assert (np.random.get_state()[1] == before[1]).all()


@pytest.mark.parametrize("workers", [0, 1])
def test_a_record_that_does_not_fit_is_named_with_its_file(pattern, tmp_path, workers):
    records = [data.serialize_example({"n": 1, "x": [0.0] * size}) for size in (2, 2, 3)]
    data.write_tfrecords(tmp_path / "train-2", records)
    with pytest.raises(data.ExampleError, match=r"^Record 2 of \S+train-2: Key: x"):
        list(data.tfrecord_input_fn(pattern, SPEC, shuffle=True, num_workers=workers))


def test_a_label_that_is_not_parsed_is_refused_at_once(pattern):
    with pytest.raises(ConfigError, match="The label 'y' is not among"):
        data.tfrecord_input_fn(pattern, SPEC, "y")


def test_sequences_come_with_their_lengths(tmp_path):
    records = [data.serialize_example({"n": n}, {"words": ["w"] * n}) for n in (2, 1)]
    data.write_tfrecords(tmp_path / "f", records)
    lists = {"words": data.FixedLenSequenceFeature([], "string")}
    ((x, y),) = data.tfrecord_input_fn(
        tmp_path / "f", {"n": SPEC["n"]}, ["n"], sequence_features=lists
    )
    assert x["words"].tolist() == [[b"w", b"w"], [b"w", b""]]
    assert x["words_length"].tolist() == y["n"].tolist() == [2, 1]


def test_a_file_that_is_written_anew_is_read_anew(tmp_path):
    source = data.tfrecord_input_fn(write(tmp_path), SPEC, batch_size=1)
    data.write_tfrecords(tmp_path / "train-0", [])
    assert numbers(islice(source, 1)) == [[90]]


@pytest.mark.parametrize("compression", ["", "ZLIB"])
def test_memory_is_flat_over_a_file_ten_times_as_large(tmp_path, compression):
    def peak(count):
        data.write_tfrecords(tmp_path / "f", [bytes(4000)] * count, compression)
        tracemalloc.start()
        try:
            options = {"map_fn": len, "shuffle": True, "shuffle_buffer_size": 300}
            assert sum(data.tfrecord_input_fn(tmp_path / "f", **options)) == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(12_000) < 1.1 * peak(1_200)


def classifier():
    torch.manual_seed(0)
    return torchport.ClassificationEstimatorModule(torch.nn.Linear(2, 3))


def test_an_estimator_resumes_exactly_and_two_ranks_equal_one(pattern, tmp_path):
    def train(folder, steps, batch_size=20, map_fn=noisy, **config):
        input_fn = data.tfrecord_input_fn(
            pattern, SPEC, None, batch_size, shuffle=True, map_fn=map_fn
        )
        estimator = torchport.Estimator(classifier(), folder, {"seed": 1, **config})
        return estimator.train(input_fn, max_steps=steps).module

    train(tmp_path / "run", 4)
    assert_same_weights(train(tmp_path / "run", 15), train(None, 15))
    plain = lambda batch: (batch["x"], batch["n"] % 3)  # noqa: E731
    assert_same_weights(
        train(None, 15, 10, plain, devices=2), train(None, 15, 20, plain), atol=1e-6
    )


def test_a_base_model_takes_the_batches_as_they_come(pattern):
    class Line(torchport.BaseModel):
        input_spec = {"x": {"shape": [None, 2], "type": "float32"}}

        def _build(self, **config):
            self.layer = torch.nn.Linear(2, 1)

        def _model(self, inputs, mode, **config):
            return {"y": self.layer(inputs["x"])}

        def _loss(self, outputs, inputs, **config):
            return outputs["y"].square().mean()

        def _metrics(self, outputs, inputs, **config):
            return {"n": inputs["n"].float().mean()}

    records = data.tfrecord_input_fn(pattern, SPEC, batch_size=50, shuffle=True)
    datasets = dict.fromkeys(["training", "validation", "test"], records)
    model = Line(datasets, batch_size=50, learning_rate=0.1)
    model.fit(7)
    assert model.global_step == 7
    assert model.evaluate("test")["n"] == pytest.approx((COUNT - 1) / 2)


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.trained, self.validated = torch.nn.Linear(2, 1), [], []

    def training_step(self, batch):
        self.trained.append(batch["n"].tolist())
        return self.layer(batch["x"]).mean()

    def validation_step(self, batch):
        self.validated += batch["n"].tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.parametrize("stop", [4, 6])
def test_a_plain_lightning_module_resumes_at_its_position(pattern, tmp_path, stop):
    def fit(steps, ckpt_path=None):
        torch.manual_seed(1 if ckpt_path else 0)
        module, trainer = Recorder(), make_trainer(max_steps=steps)
        trainer.fit(module, data.TFRecordData(pattern, SPEC, None, 40), ckpt_path=ckpt_path)
        trainer.save_checkpoint(tmp_path / f"{steps}.ckpt")
        return module.trained

    whole = fit(14)
    assert whole[:6] != whole[6:12]
    assert fit(stop) + fit(14, tmp_path / f"{stop}.ckpt") == whole


def test_plain_ddp_gives_each_rank_its_own_records(tmp_path):
    pattern, module = write(tmp_path), Recorder()
    with forked_ranks(2, threads=1):
        trainer = make_trainer(max_epochs=1, strategy="ddp", devices=2, num_sanity_val_steps=0)
        trainer.fit(module, data.TFRecordData(pattern, SPEC, None, 40, val=pattern))
        ranks = gather_objects(trainer, (np.concatenate(module.trained), module.validated))
    for first, second in zip(*ranks, strict=True):
        assert sorted([*first, *second]) == list(range(COUNT))


class FromFeatures(torchport.ClassificationEstimatorModule):
    def __init__(self):
        super().__init__(torch.nn.Linear(2, COUNT))

    def forward(self, features):
        return self.model(features["x"])


def test_fit_takes_the_features_from_yaml(tmp_path, cli):
    features = {"n": {"shape": [], "dtype": "int64"}, "x": {"shape": [2], "dtype": "float32"}}
    settings = {"train": write(tmp_path), "features": features, "label": "n", "batch_size": 50}
    config = {
        "model": {"class_path": f"{__name__}.FromFeatures"},
        "data": {"class_path": "torchport.data.TFRecordData", "init_args": settings},
        "trainer": {"max_epochs": 2},
        "model_dir": str(tmp_path / "run"),
    }
    (tmp_path / "fit.yaml").write_text(yaml.safe_dump(config))
    status, out, error = cli("fit", "-c", tmp_path / "fit.yaml")
    assert (status, out.split(":")[0]) == (0, "Step 10"), error

import resource
from contextlib import contextmanager
from fractions import Fraction

import pytest
import torch

from tests.helpers.weights import assert_same_weights
from tests.runtime.toy import Toy, numbered
from torchport.runtime import Engine, NanLossError, StepCallback
from torchport.runtime.checkpointing.files import list_checkpoints, read_checkpoint
from torchport_compat.errors import CheckpointError, TorchportError, TorchportWarning


def train(folder, max_steps, module=None, hooks=(), **settings):
    engine = Engine(module or Toy(), folder, settings)
    engine.train(numbered, max_steps=max_steps, hooks=hooks)
    return engine.module


def flip_a_weight(path):
    data, weight = bytearray(path.read_bytes()), read_checkpoint(path)["state_dict"]["net.0.weight"]
    data[data.index(weight.numpy().tobytes())] ^= 1
    path.write_bytes(data)


@contextmanager
def file_size_limit(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        ({}, [11]),
        ({"save_checkpoints_steps": 2, "keep_checkpoint_max": 3}, [8, 10, 11]),
        ({"save_checkpoints_steps": 4, "keep_checkpoint_max": None}, [4, 8, 11]),
        ({"save_checkpoints_secs": 1e-9}, [7, 8, 9, 10, 11]),
    ],
)
def test_intervals_and_retention(settings, steps, tmp_path):
    train(tmp_path, 11, **settings)
    assert list(list_checkpoints(tmp_path)) == steps


def test_one_flipped_bit_is_noticed(tmp_path):
    train(tmp_path, 4, save_checkpoints_steps=2)
    flip_a_weight(tmp_path / "torchport-4.ckpt")
    with pytest.warns(TorchportWarning, match="checksum.*Using torchport-2.ckpt"):
        resumed = train(tmp_path, 3, keep_checkpoint_max=1)
    assert resumed.seen == [2]
    assert read_checkpoint(tmp_path / "torchport-3.ckpt")["global_step"] == 3


def test_a_run_whose_checkpoints_are_all_damaged_does_not_start_again_in_silence(tmp_path):
    (tmp_path / "torchport-9.ckpt").touch()
    with pytest.raises(CheckpointError, match="move the damaged files away"):
        train(tmp_path, 1)


def test_a_full_disk_loses_nothing(tmp_path):
    train(tmp_path, 2)
    quiet = {"save_summary_steps": None, "log_step_count_steps": None}
    with pytest.raises(TorchportError, match="No room to write"), file_size_limit(5000):
        train(tmp_path, 4, keep_checkpoint_max=1, **quiet)
    assert [path.name for path in tmp_path.glob("*torchport*")] == ["torchport-2.ckpt"]
    assert_same_weights(train(tmp_path, 4), train(None, 4))


def test_a_full_disk_under_the_summaries_is_as_clear(tmp_path):
    with pytest.raises(TorchportError, match="No room to write"), file_size_limit(300):
        train(tmp_path, 200, save_summary_steps=1)


def test_weights_that_the_last_update_ruined_are_not_saved(tmp_path):
    class Ruin(StepCallback):
        def on_before_optimizer_step(self, trainer, module, optimizer):
            module.net[0].bias.grad.fill_(torch.inf)

    engine = Engine(Toy(), tmp_path)
    engine.train(numbered, steps=2)
    with pytest.raises(NanLossError, match=r"net\.0\.bias"):
        engine.train(numbered, steps=1, hooks=[Ruin()])
    engine.train(numbered, steps=1)
    assert_same_weights(engine.module, train(None, 3))


def test_pickles_are_neither_written_nor_read(tmp_path):
    class Fancy(StepCallback):
        def state_dict(self):
            return {"ratio": Fraction(1, 3)}

    with pytest.raises(CheckpointError, match=r"fractions\.Fraction"):
        train(tmp_path, 1, hooks=[Fancy()])
    assert not list_checkpoints(tmp_path)
    torch.save({"state_dict": {}, "ratio": Fraction(1, 3)}, tmp_path / "torchport-1.ckpt")
    with pytest.raises(CheckpointError, match="could run code"):
        train(tmp_path, 2)


def test_a_newer_format_is_refused(tmp_path):
    torch.save(
        {"state_dict": {}, "torchport": {"format_version": 2}}, tmp_path / "torchport-1.ckpt"
    )
    with pytest.raises(CheckpointError, match="Upgrade torchport"):
        train(tmp_path, 2)


def test_another_module_is_refused_and_left_untouched(tmp_path):
    train(tmp_path, 1)
    other = Toy()
    other.net[3] = torch.nn.Linear(8, 2)
    with pytest.raises(CheckpointError, match=r"net\.3\.weight is \[2, 8\] in the module"):
        train(tmp_path, 2, other)
    assert other.global_step == 0
    assert torch.equal(other.net[0].weight, Toy().net[0].weight)


def test_a_rate_resumes_as_a_hook_left_it_unless_the_code_has_changed(tmp_path):
    class Halve(StepCallback):
        def on_step_end(self, trainer, module, step):
            trainer.optimizers[0].param_groups[0]["lr"] /= 2

    def rate(module):
        return module.named_optimizers["all"].param_groups[0]["lr"]

    train(tmp_path, 1, Toy(rate=0.5), [Halve()])
    assert rate(train(tmp_path, 2, Toy(rate=0.5))) == 0.25
    assert rate(train(tmp_path, 3, Toy(rate=0.1))) == 0.1


def test_a_hooks_state_resumes(tmp_path):
    class Count(StepCallback):
        steps = 0

        def on_step_end(self, trainer, module, step):
            self.steps += 1

        def state_dict(self):
            return {"steps": self.steps}

        def load_state_dict(self, state):
            self.steps = state["steps"]

    train(tmp_path, 2, hooks=[Count()])
    train(tmp_path, 5, hooks=[hook := Count()])
    assert hook.steps == 5

import json

import pytest
import torch

from tests.helpers.weights import assert_same_weights
from tests.runtime.toy import Batches, Toy, numbered
from torchport.runtime import Engine, RunConfig, StepCallback
from torchport_compat.errors import ConfigError

EXPECTED = RunConfig(
    devices=2, gradient_clip_val=0.001, save_checkpoints_steps=1000, benchmark=False
)
FILES = {
    "run.yaml": "devices: 2\ngradient_clip_val: 1e-3\nsave_checkpoints_steps: 1e3\nbenchmark: no\n",
    "run.toml": "devices = 2\ngradient_clip_val = 1e-3\nsave_checkpoints_steps = 1_000\n"
    "benchmark = false\n",
    "RUN.JSON": json.dumps(EXPECTED.to_dict()),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_give_the_same_config(name, encoding, tmp_path):
    (tmp_path / name).write_text(FILES[name], encoding=encoding, newline="\r\n")
    assert RunConfig.load(tmp_path / name) == EXPECTED


def test_replacing_one_checkpoint_interval_clears_the_other():
    changed = EXPECTED.replace(save_checkpoints_secs=5)
    assert (changed.save_checkpoints_steps, changed.devices) == (None, 2)
    assert repr(RunConfig(tf_random_seed=3)) == "RunConfig(seed=3)"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"devicez": 2}, "Did you mean 'devices'"),
        ({"devices": 0}, "at least 1"),
        ({"seed": 1.5}, "whole number"),
        ({"gradient_clip_val": float("nan")}, "above 0"),
        ({"gradient_clip_algorithm": "max"}, "'norm' or 'value'"),
        ({"compile": "yes"}, "true or false"),
        ({"save_checkpoints_steps": 1, "save_checkpoints_secs": 1}, "not both"),
        ({"max_steps": 5}, "pass max_steps to train"),
        ({"accelerator": "abacus"}, "abacus"),
    ],
)
def test_a_bad_setting_is_named(settings, message):
    with pytest.raises(ConfigError, match=message):
        Engine(Toy(), None, settings).train(numbered)


def test_other_settings_reach_the_trainer():
    class Probe(Batches):
        def on_train_start(self, trainer, module):
            self.detects_anomalies = torch.is_anomaly_enabled()

    hook = Probe()
    Engine(Toy(), None, RunConfig(callbacks=[hook], detect_anomaly=True)).train(numbered, steps=1)
    assert hook.steps == [1]
    assert hook.detects_anomalies


def test_the_seed_fixes_dropout():
    runs = [Toy(dropout=0.5) for _ in range(3)]
    for module, seed in zip(runs, [1, 1, 2], strict=True):
        torch.seed()
        Engine(module, None, {"seed": seed}).train(numbered)
    assert_same_weights(runs[0], runs[1])
    assert not torch.equal(runs[0].net[0].weight, runs[2].net[0].weight)


def test_threads_and_precision_hold_for_the_call_alone():
    seen, module, before = [], Toy(), torch.get_num_threads()
    module.net.register_forward_hook(
        lambda _, __, y: seen.append((y.dtype, torch.get_num_threads()))
    )
    engine = Engine(module, None, {"threads": 2, "precision": "bf16-mixed"})
    engine.train(numbered, steps=1)
    engine.evaluate(numbered, steps=1)
    assert seen == [(torch.bfloat16, 2)] * 2
    assert torch.get_num_threads() == before
    assert next(engine.predict(numbered)).dtype == torch.bfloat16


def test_compiling_keeps_the_names_and_the_numbers():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    class Block(torch.nn.Module):
        def __init__(self, layers):
            super().__init__()
            self.layers = layers

        def forward(self, x):
            return self.layers(x)

    plain, compiled = Toy(), Toy()
    for module in (plain, compiled):
        module.net = Block(module.net)
    Engine(plain).train(numbered)
    Engine(compiled, None, {"compile": {"backend": backend}}).train(numbered)
    assert len(graphs) == 1
    assert_same_weights(compiled, plain)


def test_forked_ranks_can_use_several_threads_after_the_caller_has():
    class Multiply(StepCallback):
        def on_step_end(self, trainer, module, step):
            self.threads = torch.get_num_threads()
            torch.ones(10**6).exp()

    before, hook = torch.get_num_threads(), Multiply()
    torch.set_num_threads(2)
    try:
        torch.ones(10**6).exp()
        Engine(Toy(), None, {"devices": 2, "threads": 2}).train(numbered, steps=1, hooks=[hook])
    finally:
        torch.set_num_threads(before)
    assert hook.threads == 2

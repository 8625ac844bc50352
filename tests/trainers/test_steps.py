"""What a step does: keys, turns, stages and lazy losses."""

import copy
import json

import pytest
import torch
from torch import nn

import torchport.nn
from tests.helpers.weights import assert_same_weights
from tests.trainers.ports import BATCHES, STAGES, Base, Model, first_model, fit, make
from tests.trainers.two_weights import SGD, Numbers, own_losses, subclass, train
from torchport import optim, trainers
from torchport.runtime import Engine
from torchport.runtime.distributed.collectives import gather_objects
from torchport.trainers.parameters import matching_parameters
from torchport_compat.errors import ConfigError


def test_all_gradients_come_from_the_weights_before_the_step():
    def products(self, batch):
        return {"a": self.model.a * self.model.b, "b": lambda: self.model.a * self.model.b}

    assert train(subclass(trainers.BaseTrainer, products)(SGD, Numbers()), 2) == (2 - 3, 3 - 2)


def test_six_steps_take_six_batches_and_the_first_only_runs_once():
    calls = []

    def losses(self, batch):
        def loss(key):
            calls.append((key, batch["index"], batch["global_step"]))
            return getattr(self.model, key) * 1

        return {"a": lambda: loss("a"), "b": lambda: loss("b")}

    def run_once(self, batch):
        calls.append(("once", batch["index"], batch["global_step"]))

    kind = subclass(
        trainers.FrequencyTrainer, losses, run_once=run_once, opt_frequency={"a": 1, "b": 2}
    )
    batches = [{"index": index} for index in range(10)]
    fit(kind(SGD, Numbers()), batches, max_steps=6)
    assert calls == [(key, i, i) for i, key in enumerate(["once", "b", "b", "a", "b", "b"])]
    assert batches[1] == {"index": 1}


def test_run_once_and_update_ops_follow_steps_and_not_batches():
    calls = []
    kind = subclass(trainers.BaseTrainer, own_losses, run_once=lambda *_: calls.append("once"))
    module = kind(SGD | {"num_steps": 3}, Numbers())
    module.update_ops.append(lambda: calls.append(module.model.a.item()))
    fit(module, accumulate_grad_batches=2)
    assert calls == ["once", 1, 0]


@pytest.mark.parametrize("norm", [lambda: nn.BatchNorm1d(6), nn.LazyBatchNorm1d])
def test_only_training_steps_move_batch_statistics(norm):
    def losses(self, batch):
        self.log_ops["again"] = lambda: self.model(batch["x"] + 5).mean()
        return {"model": self.model(batch["x"]).square().mean()}

    module = subclass(trainers.BaseTrainer, losses)({"lr": 0.1, "num_steps": 4}, norm())
    fit(module)
    expected = nn.BatchNorm1d(6)
    for batch in BATCHES[1:4]:
        expected(batch["x"])
    torch.testing.assert_close(module.model.running_mean, expected.running_mean)


def test_regularizers_join_each_loss():
    def losses(self, batch):
        return {"model": self.model(batch["x"]).sum() * 0}

    layer = torchport.nn.Dense(6, 1, kernel_regularizer=torchport.nn.L2(0.1))
    start = layer.weight.detach().clone()
    fit(subclass(trainers.BaseTrainer, losses)(SGD | {"num_steps": 2}, layer))
    torch.testing.assert_close(layer.weight, 0.8 * start)


def test_a_list_trainer_slows_its_slow_keys():
    kind = subclass(
        trainers.ListTrainer,
        lambda self, batch: [{}, own_losses(self, batch)],
        slow_keys=["b"],
        slow_factor=0.25,
        get_learning_rate_multiplier=lambda self, i: 2 * i,
    )
    assert train(kind(SGD, Numbers()), 3) == (2 - 2, 3 - 0.5)


def test_equal_decay_bounds_switch_the_rate_at_once():
    config = SGD | {"lr_end": 0.25, "lr_decay_begin": 2, "lr_decay_end": 2}
    assert train(subclass(trainers.BaseTrainer, own_losses)(config, Numbers()), 4)[0] == 2 - 1.5


def test_num_epochs_sets_the_length_and_the_decay():
    module = subclass(trainers.BaseTrainer, own_losses)(
        SGD | {"lr_end": 0, "num_epochs": 2}, Numbers()
    )
    fit(module, BATCHES[:2])
    assert (module.global_step, module.model.a.item()) == (4, 2 - 0.75 - 0.5 - 0.25)


BASE_CLASSES = {"TFOptimizer", "CustomOptimizer"}


@pytest.mark.parametrize(
    "name", sorted({n for n in optim.__all__ if n.endswith("Optimizer")} - BASE_CLASSES)
)
def test_every_tensorflow_optimizer_trains(name):
    module = subclass(trainers.BaseTrainer, own_losses)({"lr": 0.1, "optimizer": name}, Numbers())
    assert train(module, 3)[0] < 2
    assert type(module.named_optimizers["a"]).__name__ == name


def test_training_stops_at_the_last_stages_end_and_text_keys_sort_as_numbers(tmp_path):
    stages = {10: {"end": 6, "losses": ["b"]}, 2: {"end": 3, "losses": ["a"]}}
    (tmp_path / "config.json").write_text(json.dumps(SGD | {"num_steps": 9, "stages": stages}))
    module = subclass(trainers.MultiStageTrainer, own_losses)(tmp_path / "config.json", Numbers())
    assert train(module, 20) == (2 - 2, 3 - 3)
    assert (module.global_step, module.model.stage) == (6, 10)


def test_a_yaml_file_with_other_keys_works_like_a_dictionary(tmp_path):
    path = tmp_path / "train.yaml"
    path.write_text(
        "model: my.Model\niterator: my.Trainer\nbatch_size: 8\nlr: 2e-2\nlr_end: 4.0e-3\n"
        "lr_decay_begin: 6\nlr_decay_end: 33\nnum_steps: 1e1\nckpt_keep: null\n"
    )
    from_dictionary = make("base", lr="2e-2", num_steps=10)
    from_file = Base(path, copy.deepcopy(from_dictionary.model))
    fit(from_file)
    fit(from_dictionary)
    assert_same_weights(from_file.model, from_dictionary.model)
    assert (from_file.global_step, from_file.config["batch_size"]) == (10, 8)


def test_evaluates_every_loss_and_predicts_by_argument_name():
    module = make("turns")
    engine = Engine(module)
    engine.train(lambda: BATCHES, steps=3)
    results = engine.evaluate(lambda: BATCHES[:1])
    (prediction,) = engine.predict(lambda: BATCHES[:1])
    error = (prediction - BATCHES[0]["x"]).square().mean().item()
    assert results["error"] == results["loss/0/model"] == pytest.approx(error)
    others = results["loss/1/critic"] + results["loss/1/decoder"]
    assert results["loss"] == pytest.approx(error + others)
    assert_same_weights(copy.deepcopy(module).model, module.model)


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("gen", ["gen.weight", "nets.gen.weight"]),
        ("nets/gen", ["nets.gen.weight"]),
        ("model/gen/", ["gen.weight"]),
        ("tied", ["regen.weight"]),
        ("model", ["gen.weight", "regen.weight", "nets.gen.weight"]),
    ],
)
def test_keys_match_whole_components(key, expected):
    gen, regen, inner = (nn.Linear(1, 1, bias=False) for _ in range(3))
    parts = {"gen": gen, "regen": regen, "nets": nn.ModuleDict({"gen": inner}), "tied": regen}
    model = nn.ModuleDict(parts)
    names = {parameter: name for name, parameter in model.named_parameters()}
    assert [names[parameter] for parameter in matching_parameters(model, key)] == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lr": None}, "no learning rate"),
        ({"lr": "fast"}, "lr must be a number"),
        ({"num_steps": 2.5}, "num_steps must be a whole number"),
        ({"log_freq": 0}, "log_freq must be a whole number of at least 1"),
        ({"optimizer": "AdamOptimiser"}, "Did you mean 'AdamOptimizer'"),
        ({"beta1": 1.5}, "beta1 must be a number"),
        ({"optimizer_params": {"eps": 1}}, "no argument 'eps'"),
        ({"stages": None}, "needs `stages`"),
        ({"stages": {"first": {"losses": []}}}, "stage's key must be a whole number"),
        ({"stages": {1: {"loss": ["a"]}}}, "Stage 1 needs `losses`"),
        ({"stages": STAGES | {4: {"losses": []}}}, "Stage 3 has no end"),
        ({"stages": STAGES | {0: {"end": 9, "losses": []}}}, "Stage 1 ends at step 4"),
    ],
)
def test_a_faulty_config_is_refused_at_once(changes, message):
    with pytest.raises(ConfigError, match=message):
        make("staged", **changes)


def test_stages_need_a_model_that_knows_of_them():
    with pytest.raises(ConfigError, match=r"must subclass .*MultiStageModel"):
        make("staged", nn.Linear(1, 1))


@pytest.mark.parametrize(
    ("kind", "losses", "attributes", "message"),
    [
        ("Base", lambda m: {"encode": m.encoder.bias.sum()}, {}, "Did you mean 'encoder'"),
        ("Base", lambda m: m.encoder.bias.sum(), {}, "must be a dictionary"),
        ("Base", lambda m: {}, {}, "returned no loss"),
        ("Base", lambda m: {"encoder": m.encoder.bias}, {}, r"'encoder' has shape \[4\]"),
        ("Base", lambda m: {"encoder": torch.ones(())}, {}, "has no gradient"),
        ("Base", lambda m: {"critic": m.encoder.bias.sum()}, {}, "'critic' does not depend on"),
        ("Base", None, {"slow_keys": ["critic"]}, "slow_keys names 'critic'"),
        ("Base", None, {"slow_keys": ["encoder"]}, "slow_factor must be a number"),
        ("List", None, {}, "must return a list"),
        ("Frequency", None, {}, "needs an opt_frequency"),
        ("Frequency", None, {"opt_frequency": {"encoder": 0.5}}, "whole number"),
        ("Frequency", None, {"opt_frequency": ["encoder", "critic"]}, "names 'critic'"),
        ("MultiStage", None, {}, "Stage 2 names 'decoder'"),
    ],
)
def test_faulty_losses_are_refused_before_any_update(kind, losses, attributes, message):
    losses = losses or (lambda model: {"encoder": model.encoder.bias.sum()})
    mine = subclass(getattr(trainers, f"{kind}Trainer"), lambda s, _: losses(s.model), **attributes)
    module = mine({"lr": 1, "stages": STAGES}, Model())
    start = copy.deepcopy(module.model.state_dict())
    with pytest.raises(ConfigError, match=message):
        Engine(module).train(lambda: BATCHES, steps=3)
    assert_same_weights(module.model, start)


def test_keys_may_not_change_between_steps():
    kind = subclass(trainers.BaseTrainer, lambda s, _: {"ab"[s.global_step]: s.model.a * 1})
    with pytest.raises(ConfigError, match=r"returned \['b'\] at step 1, but \['a'\] at first"):
        train(kind(SGD, Numbers()), 2)


def test_a_trainer_with_no_limit_runs_to_num_steps_past_1000_epochs():
    module = subclass(trainers.BaseTrainer, own_losses)(SGD | {"num_steps": 1003}, Numbers())
    fit(module, BATCHES[:1], max_epochs=None)
    assert module.global_step == 1003


def test_a_gradient_penalty_trains_and_evaluates():
    def penalty(self, batch):
        x = batch["x"].clone().requires_grad_()
        (slope,) = torch.autograd.grad(self.model.critic(x).sum(), x, create_graph=True)
        return {"critic": (slope.norm(dim=1) - 1).square().mean()}

    engine = Engine(subclass(trainers.BaseTrainer, penalty)({"lr": 0.02}, first_model()))
    before = engine.evaluate(lambda: BATCHES)["loss"]
    engine.train(lambda: BATCHES)
    assert engine.evaluate(lambda: BATCHES)["loss"] < before / 2


def test_run_once_leaves_every_rank_with_rank_zeros_weights():
    def run_once(self, batch):
        self.model.a.copy_(batch["x"][0, 0])

    def after_step(self):
        assert gather_objects(self.trainer, self.model.a.item()) == [BATCHES[0]["x"][0, 0]] * 2

    kind = subclass(trainers.BaseTrainer, own_losses, run_once=run_once, after_step=after_step)
    Engine(module := kind(SGD, Numbers()), config={"devices": 2}).train(lambda: BATCHES, steps=1)
    assert module.model.a == BATCHES[0]["x"][0, 0]


def test_a_run_once_op_that_was_not_ported_is_refused():
    kind = subclass(trainers.BaseTrainer, own_losses, make_run_once_op=lambda self: None)
    with pytest.raises(ConfigError, match="Port it as run_once"):
        kind(SGD, Numbers())

"""N:M masks, AC/DC, OBS and M-FAC, beyond the runs that were recorded."""

import pytest
import torch
from torch import nn

import torchport
from tests.contract.entry import all_entries
from tests.helpers.callbacks import Losses
from tests.helpers.trainers import make_trainer
from tests.recipes.compression import (
    Front,
    Student,
    assert_as_recorded,
    front,
    loader,
    run_plain,
    trained,
)
from tests.recipes.helpers import modifier, pruner, recipe, zeros
from tools.record._compression_cases import CASES, Convolutional, Dense, batches, build
from torchport.recipes import RecipeCallback, load_recipe
from torchport.sparsity import fisher
from torchport_compat.errors import ConfigError, TorchportWarning


def obs(**keys):
    keys = {"end_epoch": 1, "num_grads": 4, "fisher_block_size": 8, "damp": 1e-4} | keys
    return recipe(pruner(keys.pop("params", "[fc.weight]"), "OBSPruning", **keys))


@pytest.mark.parametrize("block", [3, 8, 20])
def test_both_inverses_are_those_of_the_fisher_matrixs_blocks(block, monkeypatch):
    monkeypatch.setattr(fisher, "_CHUNK_VALUES", 40)
    *rows, vector = torch.randn(6, 20, dtype=torch.float64, generator=torch.manual_seed(0))
    whole = 0.1 * torch.eye(20, dtype=torch.float64) + sum(g.outer(g) for g in rows) / 5
    blocks = (whole[i : i + block, i : i + block].inverse() for i in range(0, 20, block))
    expected, explicit = torch.block_diag(*blocks), fisher.BlockInverse(20, block, 0.1, 5, vector)
    for row in rows:
        explicit.add(row)
    for inverse in (explicit, fisher.LowRankInverse(rows, block, 0.1, 5, vector.device)):
        torch.testing.assert_close(inverse.diagonal(), expected.diagonal())
        torch.testing.assert_close(inverse.times(vector), expected @ vector)


def test_two_of_every_four_input_channels_stay_and_sparsity_may_rise_to_that():
    net = build(Convolutional)
    largest = net.body[0].weight.abs().topk(2, dim=1).indices
    text = recipe(
        pruner("[body.0.weight]", init_sparsity=0.5, final_sparsity=0.5, mask_type="2:4"),
        pruner("[head.1.weight]", final_sparsity=0.25, mask_type="3:4", end_epoch=1),
    )
    trained(text, net, loader(Convolutional), epochs=2)
    assert net.body[0].weight.gather(1, largest).all()
    assert ((net.body[0].weight == 0).sum(1) == 2).all()
    assert ((net.head[1].weight.reshape(-1, 4) == 0).sum(1) == 1).all()


@pytest.mark.parametrize("name", ["magnitude", "whole"])
def test_magnitude_pruning_can_be_given_sparsemls_timing(name):
    native = load_recipe(CASES[name].recipe).to_yaml()
    native = native.replace("magnitude_pruning\n", "magnitude_pruning\n  timing: after_backward\n")
    assert_as_recorded(name, *run_plain(CASES[name], recipe=native))


def test_acdc_zeroes_the_momentum_of_tensorflows_optimizer_too():
    case = CASES["acdc"]
    options = {
        "optimizer": "Momentum",
        "optimizer_params": {"learning_rate": 0.05, "momentum": 0.9},
    }
    modules = front(case), Front(build(Dense), recipe_path=case.recipe, **options)
    for module in modules:
        torchport.Estimator(module).train(batches(Dense), max_steps=16)
    torch.testing.assert_close(*(module.state_dict() for module in modules))


def test_the_last_update_is_made_where_the_recipe_ends_and_missed_with_a_warning_otherwise():
    ending = obs() + modifier("EpochRange", end_epoch=1)
    assert zeros(trained(ending, Dense(), loader(Dense), 5).fc.weight) == 72
    with pytest.warns(TorchportWarning, match="one step before this pruner's last update"):
        assert zeros(trained(obs(), Dense(), loader(Dense)).fc.weight) < 72


def test_a_run_that_is_past_the_end_catches_up_in_its_first_step(tmp_path):
    torchport.Estimator(Front(Dense()), tmp_path).train(batches(Dense), max_steps=9)
    module = Front(Dense(), recipe_path=obs())
    torchport.Estimator(module, tmp_path).train(batches(Dense), steps=1)
    assert zeros(module.model.fc.weight) == 72


def test_mfac_samples_gradients_until_training_has_given_enough():
    text = recipe(pruner(name="MFACPruning", end_epoch=1, num_grads=4, fisher_block_size="null"))
    runs = [text, text + "    use_gradient_buffering: false\n"]
    reusing, sampling = (trained(each, build(Dense), loader(Dense), 2) for each in runs)
    assert torch.equal(reusing.fc.weight, sampling.fc.weight)


def test_mfac_samples_from_data_that_it_is_given_unless_told_to_reuse_gradients():
    reusing = CASES["mfac"].recipe + "    use_gradient_buffering: true\n"
    for name, text in [("mfac_given_data", CASES["mfac_given_data"].recipe), ("mfac", reusing)]:
        native, losses = load_recipe(text).to_yaml(), Losses()
        module = front(CASES[name], native, gradient_data=batches(Dense))
        torchport.Estimator(module).train(batches(Dense), [losses], max_steps=20)
        assert_as_recorded(name, module.model, losses.values)


def test_gradients_come_from_the_given_data_at_the_given_size():
    def weights(text, **options):
        return trained(text, build(Dense), loader(Dense), 2, **options).fc.weight

    for size in (4, 16):
        resized = weights(obs(num_grads=2, grad_sampler_kwargs={"batch_size": size}))
        assert torch.equal(resized, weights(obs(num_grads=2), gradient_data=loader(Dense, size)))
        assert not torch.equal(resized, weights(obs(num_grads=2)))
    with pytest.warns(TorchportWarning, match="only 4 of the 9 gradients"):
        weights(obs(num_grads=9))


class Counting(Student):
    seen = ()

    def training_step(self, batch):
        self.seen += ((batch[0].sum().item(), torch.rand(()).item()),)
        return super().training_step(batch, 0)


def test_sampling_moves_neither_the_data_nor_the_generators():
    runs = []
    for text in (obs(), None):
        torch.manual_seed(0)
        runs.append(Counting(Dense()))
        data = loader(Dense, shuffle=True, num_workers=1, persistent_workers=True)
        make_trainer(RecipeCallback(text), max_epochs=2).fit(runs[-1], data)
    assert runs[0].seen == runs[1].seen


@pytest.mark.parametrize("entry", all_entries(), ids=lambda entry: entry.name)
def test_every_front_end_is_pruned_by_obs_and_quantized_and_resumes(entry, tmp_path):
    text = obs(params=[entry.pruned]) + modifier("Quantization", start_epoch=1)

    def train(folder, steps):
        driver, callback = entry.open(folder), RecipeCallback(text, steps_per_epoch=2)
        driver.train(entry.input_fn(), hooks=[callback], max_steps=steps)
        return driver.module.state_dict(), torch.cat([m.flatten() for m in callback.masks.values()])

    _, kept = train(tmp_path, 5)
    assert kept.float().mean() == pytest.approx(0.25, abs=0.02)
    resumed, whole = train(tmp_path, 12)[0], train(None, 12)[0]
    assert any(key.endswith("weights.high") for key in whole)
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


def test_what_cannot_fit_or_be_sampled_is_refused_before_the_first_step():
    large, manual = Student(nn.Sequential(nn.Linear(1000, 1000))), Student(Dense())
    manual.automatic_optimization = False
    huge = {"params": "[0.weight]", "start_epoch": 5, "end_epoch": 6}
    for module, text, data, message in [
        (
            large,
            obs(**huge, fisher_block_size=10**6),
            loader(Dense),
            "needs 3.6 TiB .* Lower fisher",
        ),
        (
            large,
            recipe(pruner(name="MFACPruning", num_grads=10**7, **huge)),
            loader(Dense),
            "num_grads",
        ),
        (manual, obs(), loader(Dense), "makes its own update"),
        (Student(Dense()), obs(), iter(loader(Dense)), "Give gradient_data="),
    ]:
        with pytest.raises(ConfigError, match=message):
            make_trainer(RecipeCallback(text, steps_per_epoch=4), max_epochs=1).fit(module, data)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (recipe(pruner(mask_type="2:4")), "a 2:4 mask has a sparsity of 0.5, not 0.75"),
        (recipe(pruner(mask_type="4:2")), "keeps some of M"),
        (obs(mask_type="[1, 4]"), "OBS has no such mask_type"),
        (obs(mask_type="block4", fisher_block_size=50), "that 4 divides"),
        (obs(grad_sampler_kwargs={"shuffle": True}), "has no key 'shuffle'"),
        (obs() + pruner(), "overlaps"),
        (CASES["acdc"].recipe.replace("start_epoch: 1", "start_epoch: 0.5"), "whole epochs"),
    ],
)
def test_faults_are_named_with_their_line(text, message):
    with pytest.raises(ConfigError, match=rf"<recipe>:\d+: .*{message}"):
        load_recipe(text)


def test_show_has_the_phases_and_the_memory(cli, tmp_path):
    (source := tmp_path / "recipe.yaml").write_text(CASES["acdc"].recipe)
    rows = cli("recipe", "show", source)[1].splitlines()[4:11]
    assert [row.split()[-1] for row in rows] == [f"{n}.0%" for n in (0, 0, 70, 0, 70, 70, 70)]
    source.write_text(obs() + modifier("Distillation", end_epoch=0.5))
    out = cli("recipe", "show", source, "--plot", tmp_path / "plot.png")[1]
    assert "distilled: from step 0 to 50" in out
    assert "4 gradients, and 32 bytes a weight (30.5 MiB a million)" in out


def test_show_and_its_plot_name_the_methods(cli, tmp_path):
    halving = pruner("[out.weight]", final_sparsity=0.5, mask_type="2:4")
    (source := tmp_path / "recipe.yaml").write_text(obs() + halving)
    out = cli("recipe", "show", source, "--plot", tmp_path / "plot.svg")[1]
    for text in (out, (tmp_path / "plot.svg").read_text()):
        assert "obs_pruning, magnitude_pruning with 2:4 masks" in text


def test_mfacs_options_may_be_nested_as_in_early_versions():
    options = {"num_grads": {0.0: 2, 0.5: 4}, "available_gpus": ["cuda:0"]}
    flat, nested = (
        pruner(name="MFACPruning", **keys) for keys in (options, {"mfac_options": options})
    )
    assert load_recipe(recipe(nested)) == load_recipe(recipe(flat))

import copy

import pytest
import torch
from torch import nn
from torch.distributions import Bernoulli, kl_divergence
from torch.nn.functional import cross_entropy

import torchport
from tests.contract.entry import all_entries
from tests.helpers.callbacks import Losses
from tests.helpers.trainers import make_trainer
from tests.recipes.compression import RECORDED, BatchLosses, Front, Student, loader
from tests.recipes.helpers import modifier, recipe
from tools.record._compression_cases import CASES, Dense, TwoHeads, batches, build
from torchport import demo
from torchport.recipes import RecipeCallback, load_recipe
from torchport.recipes.divergence import distillation_loss, output_pairs
from torchport_compat.errors import ConfigError, TorchportError, TorchportWarning

RECIPE, DATA = CASES["distillation"].recipe, batches(Dense)
EXPECTED = pytest.approx(RECORDED["distillation/losses"][:4], rel=1e-5)
ONLY_TEACHER = recipe(modifier("Distillation", hardness=1))
ENTRIES = {entry.name: entry for entry in all_entries()}


def losses_of(module, teacher, text=RECIPE, callback=None):
    losses, callback = BatchLosses(), callback or RecipeCallback(text, teacher=teacher)
    make_trainer(callback, losses, max_epochs=1).fit(module, loader(Dense))
    return losses.seen


def engine_losses(module, data=DATA, *hooks, **config):
    losses = Losses()
    torchport.Estimator(module, config=config).train(data, [*hooks, losses], steps=4)
    return losses.values


def front(net=None, text=RECIPE, **options):
    optimizer = {
        "optimizer": "Momentum",
        "optimizer_params": {"learning_rate": 0.05, "momentum": 0.9},
    }
    return Front(net or build(Dense), recipe_path=text, **optimizer, **options)


class Dropping(Dense):
    def forward(self, x, training=True):
        return nn.functional.dropout(super().forward(x), training=training or self.training)


def test_the_teacher_is_neither_trained_nor_saved_nor_left_changed(tmp_path):
    teacher, losses = build(Dropping, seed=1), Losses()
    before = copy.deepcopy(teacher.state_dict())
    estimator = torchport.Estimator(front(teacher=teacher), tmp_path).train(DATA, [losses], steps=4)
    assert losses.values == EXPECTED
    torch.testing.assert_close(teacher.state_dict(), before, rtol=0, atol=0)
    assert teacher.training
    assert teacher.fc.weight.grad is None
    saved = estimator.latest_checkpoint().read_bytes()
    assert before["fc.weight"].numpy().tobytes() not in saved
    assert estimator.module.model.fc.weight.detach().numpy().tobytes() in saved


def test_a_checkpoint_is_a_teacher_and_evaluating_needs_none(tmp_path):
    saved = front(
        build(Dense, seed=1), recipe(modifier("TrainableParams", params="__ALL__", trainable=0))
    )
    torchport.Estimator(saved, tmp_path).train(DATA, steps=1)
    assert engine_losses(front(teacher=tmp_path)) == EXPECTED
    fitting = make_trainer(max_steps=0)
    fitting.fit(Student(build(Dense, seed=1)), loader(Dense))
    fitting.save_checkpoint(tmp_path / "plain.ckpt")
    assert losses_of(Student(build(Dense)), tmp_path / "plain.ckpt") == EXPECTED
    torch.save(build(Dense, seed=1).state_dict(), tmp_path / "bare.pt")
    for path in (tmp_path, tmp_path / "bare.pt"):  # of the network, and not of the whole module
        assert losses_of(Student(build(Dense)), path) == EXPECTED
    assert torchport.Estimator(front(), tmp_path).evaluate(DATA)["loss"] > 0


@pytest.mark.parametrize("file", ["", "model.ckpt-120", "model.ckpt-120.index"])
def test_a_tensorflow_run_is_a_teacher_and_stays_float_beside_a_quantized_student(file, tmp_path):
    run, (x, y) = demo.copy_run(tmp_path) / file, demo.load_digits()
    data, loaded = [(torch.tensor(x[:8, None]), torch.tensor(y[:8]))], demo.DigitsNet()
    torchport.load_tf_checkpoint(loaded, run, example_inputs=data[0][:1])
    student = demo.DigitsNet()
    engine_losses(front(student, recipe(modifier("Quantization"))), data)
    runs = [
        engine_losses(front(copy.deepcopy(student), teacher=t), data, seed=0) for t in (run, loaded)
    ]
    assert runs[0] == runs[1]


@pytest.mark.parametrize("name", ["base_model", "model"])
@pytest.mark.parametrize("as_network", [False, True])
def test_other_front_ends_learn_from_their_own_kind_or_from_its_network(name, as_network):
    entry = ENTRIES[name]
    student, teacher, x = entry.module(), entry.make(0.0), entry.examples()[0][:8]
    with torch.no_grad():
        is_whole = name == "model" and not as_network
        pairs = (
            zip(student(x), teacher(x), strict=True)
            if is_whole
            else [(student.net(x), teacher.net(x))]
        )
        expected = distillation_loss(pairs, 2).item()
    callback = RecipeCallback(ONLY_TEACHER, teacher=teacher.net if as_network else teacher)
    with pytest.warns(TorchportWarning, match="probabilities") if is_whole else torch.enable_grad():
        losses = engine_losses(student, entry.input_fn(), callback)
    assert losses[0] == pytest.approx(expected, rel=1e-5)


def test_an_edflow_trainer_with_one_loss_distills_and_one_with_several_is_refused():
    class Trainer(torchport.trainers.BaseTrainer):
        def make_losses(self, batch):
            return {"model": cross_entropy(self.model(batch["x"]), batch["y"])}

    net, data = build(Dense), [{"x": x, "y": y} for x, y in DATA]
    torchport.nn.add_regularizers(net.fc, weight=torchport.nn.L2(1.0))
    penalty = torchport.nn.regularization_loss(net).item()
    callback = RecipeCallback(RECIPE, teacher=build(Dense, seed=1))
    losses = engine_losses(Trainer({"lr": 0.01}, net), data[:1], callback)
    assert losses[0] - penalty == pytest.approx(RECORDED["distillation/losses"][0], rel=1e-4)
    entry = ENTRIES["edflow_base"]
    callback = RecipeCallback(RECIPE, teacher=entry.module())
    with pytest.raises(ConfigError, match="has several: body, head, critic"):
        engine_losses(entry.module(), entry.input_fn(), callback)


def test_penalties_keep_their_whole_weight():
    net = build(Dense)
    torchport.nn.add_regularizers(net.fc, weight=torchport.nn.L2(1.0))
    penalty = torchport.nn.regularization_loss(net).item()
    losses = engine_losses(front(net, ONLY_TEACHER, teacher=build(Dense)))
    assert losses[0] == pytest.approx(penalty)


def test_a_compiled_student_is_seen():
    module = front(teacher=build(Dense, seed=1))
    assert engine_losses(module, compile={"backend": "eager"}) == EXPECTED


class ByHand(Student):
    def __init__(self, callback=None):
        super().__init__(build(Dense))
        self.automatic_optimization, self.callback = False, callback

    def training_step(self, batch, batch_idx):
        logits = self.net.out(self.net.fc(batch[0]).tanh())
        loss = cross_entropy(logits, batch[1])
        if self.callback:
            loss = self.callback.distill(loss, logits, batch[0])
        self.optimizers().zero_grad()
        self.manual_backward(loss)
        self.optimizers().step()
        return loss.detach()


def test_a_module_hands_over_its_outputs_where_they_cannot_be_found():
    callback = RecipeCallback(RECIPE, teacher=build(Dense, seed=1))
    assert losses_of(ByHand(callback), None, callback=callback) == EXPECTED
    module = ByHand()
    with pytest.raises(ConfigError, match=r"callback\.distill"):
        losses_of(module, Dense())
    assert "training_step" not in vars(module)


@pytest.mark.parametrize("turn", [0, 1])
def test_handing_over_in_some_steps_only_is_refused(turn):
    callback = RecipeCallback(RECIPE, teacher=Dense())

    class Alternating(Student):
        def training_step(self, batch, batch_idx):
            logits = self.net(batch[0])
            loss = cross_entropy(logits, batch[1])
            return callback.distill(loss, logits, batch[0]) if batch_idx % 2 == turn else loss

    with pytest.raises(ConfigError, match="in some steps only"):
        losses_of(Alternating(Dense()), None, callback=callback)


def test_a_binary_canned_classifier_learns_its_teachers_two_probabilities():
    columns, features = [torchport.feature_column.numeric_column("x", 8)], {"x": DATA[0][0]}
    student, teacher = (torchport.estimator.DNNClassifier([n], columns).module for n in (3, 9))
    taught, own = (Bernoulli(logits=module(features) / 2) for module in (teacher, student))
    expected = 4 * kl_divergence(taught, own).sum().item()
    callback = RecipeCallback(ONLY_TEACHER, teacher=teacher)
    losses = engine_losses(student, [(features, DATA[0][1] % 2)], callback)
    assert losses[0] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("shape", [(8,), (8, 1)])
def test_one_number_for_each_example_is_not_taken_for_classes(shape):
    (teaching,) = load_recipe(ONLY_TEACHER).modifiers
    with pytest.raises(ConfigError, match="no output has several classes"):
        output_pairs(torch.ones(shape), torch.ones(shape), teaching)


class Named(Dense):
    def forward(self, x, noise=0):
        return super().forward(x + noise)


def test_the_teacher_gets_only_its_inputs():
    data = [({"x": x, "noise": torch.zeros(8)}, y) for x, y in DATA]
    text = recipe(modifier("Distillation", teacher_input_keys=["x"]))
    assert engine_losses(front(build(Named), text, teacher=build(Dense, seed=1)), data) == EXPECTED


def test_disabling_trains_on_the_task_alone():
    alone = losses_of(Student(build(Dense)), None, recipe(modifier("EpochRange", end_epoch=1)))
    assert losses_of(Student(build(Dense)), "disable") == alone


def test_a_masked_class_counts_for_nothing():
    logits = torch.tensor([[1.0, 2.0, -torch.inf]], requires_grad=True)
    loss = distillation_loss([(logits, logits.detach() * 2)], 2)
    assert loss == distillation_loss([(logits[:, :2], logits.detach()[:, :2] * 2)], 2)
    assert torch.autograd.grad(loss, logits)[0].isfinite().all()


@pytest.mark.parametrize(
    ("teacher", "text", "message"),
    [
        (None, RECIPE, "<recipe>:2: the recipe distills, but there is no teacher"),
        ("self", RECIPE, "'self' is not supported"),
        (3, RECIPE, "not a int"),
        ("absent.ckpt", RECIPE, "absent.ckpt"),
        (Dense(), recipe(modifier("EpochRange", end_epoch=1)), "has no DistillationModifier"),
        (nn.Linear(8, 5), RECIPE, r"\[8, 4\] in the student, but \[8, 5\]"),
        (TwoHeads(), recipe(modifier("Distillation", distill_output_keys=["a"])), "teacher has no"),
    ],
)
def test_a_teacher_that_does_not_fit_is_refused(teacher, text, message):
    with pytest.raises(TorchportError, match=message):
        losses_of(Student(Dense()), teacher, text)


def test_a_teacher_inside_the_module_is_refused():
    module = Student(Dense())
    module.teacher = Dense()
    with pytest.raises(ConfigError, match="part of the module"):
        losses_of(module, module.teacher)

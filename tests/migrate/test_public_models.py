"""Ports of public checkpoints give the outputs that TensorFlow computes with them."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.migrate.ports import Net
from tests.migrate.recordings import FIXTURES
from torchport import load_tf_checkpoint, optim
from torchport import nn as tf
from torchport_compat.errors import TorchportWarning

pytestmark = pytest.mark.filterwarnings("error::torchport_compat.errors.TorchportWarning")


def recorded(model):
    with np.load(FIXTURES / "public_models.npz") as stored:
        names = [name for name in stored if name.startswith(f"{model}/")]
        return {name.partition("/")[2]: torch.from_numpy(stored[name]) for name in names}


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)


class Bert(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.kinds = nn.Embedding(15, 4), nn.Embedding(2, 4)
        self.places = nn.Parameter(torch.zeros(16, 4))
        self.norm = nn.LayerNorm(4, eps=1e-12)
        block = nn.TransformerEncoderLayer(4, 4, 16, 0.1, "gelu", 1e-12, batch_first=True)
        self.blocks = nn.TransformerEncoder(block, 2, enable_nested_tensor=False)
        self.summary, self.follows = nn.Linear(4, 4), nn.Linear(4, 2)
        self.guess = nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.LayerNorm(4, eps=1e-12))
        self.prior = nn.Parameter(torch.zeros(15))

    def forward(self, words, kinds):
        x = self.blocks(self.norm(self.words(words) + self.kinds(kinds) + self.places))
        pooled = self.summary(x[:, 0]).tanh()
        return pooled, self.follows(pooled), F.linear(self.guess(x), self.words.weight, self.prior)


def test_bert_needs_no_rules(shared):
    net, io = Bert().eval(), recorded("bert")
    inputs = io["words"], io["kinds"]
    report = load_tf_checkpoint(net, shared / "checkpoints/bert-tiny/files", example_inputs=inputs)
    # It is barely trained, so its outputs alone would not show a query swapped with a key.
    packed = [
        m for m in report.matches if m.parameter == "blocks.layers.1.self_attn.in_proj_weight"
    ]
    assert {match.variable: match.region[1] for match in packed} == {
        f"bert/encoder/layer_1/attention/self/{part}/kernel": start
        for part, start in (("query", 0), ("key", 4), ("value", 8))
    }
    pooled, next_sentence, vocabulary = net(*inputs)
    assert_close(pooled, io["pooled"])
    assert_close(next_sentence, io["next_sentence"])
    assert_close(vocabulary.flatten(0, 1), io["vocabulary"][: io["words"].numel()])


class PhaseNet(nn.Module):
    def __init__(self):
        super().__init__()

        def block(inputs, outputs, stride=1, convolution=tf.Conv1d, bias=False):
            layer = convolution(inputs, outputs, 7, stride, padding="same", bias=bias)
            return nn.Sequential(layer, tf.BatchNorm1d(outputs), nn.ReLU())

        widths = [8, 16, 32, 64]
        self.head = nn.Conv1d(8, 3, 1)
        self.entry, self.bottom = block(3, 8, bias=True), block(64, 128)
        self.widen = nn.ModuleList(block(max(n // 2, 8), n) for n in widths)
        self.shrink = nn.ModuleList(block(n, n, 4) for n in widths)
        self.grow = nn.ModuleList(block(2 * n, n, 4, tf.ConvTranspose1d) for n in widths[::-1])
        self.merge = nn.ModuleList(block(2 * n, n) for n in widths[::-1])

    def forward(self, waves):
        x, skips = self.entry(waves.mT), []
        for widen, shrink in zip(self.widen, self.shrink, strict=True):
            skips.append(widen(x))
            x = shrink(skips[-1])
        x = self.bottom(x)
        for grow, merge in zip(self.grow, self.merge, strict=True):
            x = merge(torch.cat([skips.pop(), grow(x)], 1))
        return self.head(x).mT


def test_phasenet_needs_no_rules(shared):
    net, io = PhaseNet().eval(), recorded("phasenet")
    optimizer = optim.create("AdamOptimizer", net.parameters(), learning_rate=0.01)
    path = shared / "checkpoints/phasenet-unet/files"
    report = load_tf_checkpoint(net, path, example_inputs=(io["waves"],), optimizer=optimizer)
    assert_close(net(io["waves"]), io["logits"])
    assert len(report.slots) == 2 * len(list(net.parameters()))


class RouteNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.link_update = tf.GRUCell(32, 32, recurrent_activation="hard_sigmoid")
        self.path_update = tf.GRUCell(32, 32, recurrent_activation="hard_sigmoid")
        hidden = nn.Linear(32, 256), nn.SELU(), nn.Linear(256, 256), nn.SELU()
        self.readout = nn.Sequential(*hidden, nn.Linear(256, 1))

    def forward(self, capacity, traffic, routes):
        links, paths = F.pad(capacity, (0, 31)), F.pad(traffic, (0, 31))
        for _ in range(3):
            messages = torch.zeros_like(links)
            for hop in routes.T:
                paths, _ = self.path_update(links[hop], [paths])
                messages = messages.index_add(0, hop, paths)
            links, _ = self.link_update(messages, [links])
        return self.readout(paths)


def test_routenet_needs_one_rule(shared):
    """Its cells are called `kernel` and `kernel_1`, and run in the other order."""
    net, io = RouteNet(), recorded("routenet")
    inputs = io["capacity"], io["traffic"], io["routes"]
    path = shared / "checkpoints/routenet-gru/files"
    with pytest.warns(TorchportWarning, match="path_update, link_update.*order alone"):
        load_tf_checkpoint(net, path, example_inputs=inputs)
    load_tf_checkpoint(net, path, example_inputs=inputs, name_map={"kernel": "link_update"})
    assert_close(net(*inputs), io["delay"])


@pytest.mark.parametrize("stock", [True, False])
def test_cudnn_lstms(shared, stock):
    def run(net, characters):
        x = net.layers(net.table(characters))
        return x[0] if stock else x

    cells = [tf.LSTMCell(100, 128), tf.LSTMCell(128, 128)]
    layers = nn.LSTM(100, 128, 2, batch_first=True) if stock else tf.RNN(cells, True)
    net, io = Net(run, table=nn.Embedding(465, 100), layers=layers), recorded("textgenrnn")
    load_tf_checkpoint(
        net,
        shared / "checkpoints/keras2-textgenrnn/files/textgenrnn_weights.hdf5",
        example_inputs=(io["characters"],),
        name_map={"ignore": ["attention", "output"]},
    )
    assert_close(net(io["characters"]), io["states"])


def test_sparseml_run_gives_its_masked_logits(shared):
    folder = shared / "reference/runs/sparseml"
    io = np.load(folder / "io.npz")
    x = torch.from_numpy(io["x"]).permute(0, 3, 1, 2)
    convolutions = nn.Conv2d(1, 8, 3, padding=1), tf.Conv2d(8, 16, 3, 2, padding="same")
    layers = [layer for convolution in convolutions for layer in (convolution, nn.ReLU())]
    net = nn.Sequential(*layers, nn.Flatten(), nn.Dropout(), nn.Linear(256, 10)).eval()
    report = load_tf_checkpoint(net, folder, example_inputs=(x,))
    assert_close(net(x), torch.from_numpy(io["eval_logits"]))
    assert report.global_step == 140
    assert [int((~mask).sum()) for mask in report.masks.values()] == [753, 1672]


def test_edflow_run_has_two_optimizers_with_counts_of_their_own(shared):
    folder = shared / "reference/runs/edflow"
    io = np.load(folder / "io.npz")
    net = nn.Sequential(nn.Linear(64, 16), nn.Tanh(), nn.Linear(16, 64), nn.Sigmoid())
    both, decoder = (
        optim.create("AdamOptimizer", part.parameters(), beta1=0.5, beta2=0.9)
        for part in (net, net[2])
    )
    report = load_tf_checkpoint(net, folder, example_inputs=(io["x"],), optimizer=[both, decoder])
    assert_close(net(torch.from_numpy(io["x"])), torch.from_numpy(io["reconstruction"]))
    assert report.global_step == 120
    assert [o.state[net[2].weight]["step"] for o in (both, decoder)] == [59, 60]
    assert not torch.equal(both.state[net[2].weight]["m"], decoder.state[net[2].weight]["m"])

"""Ports of the networks in tools/record/_architectures.py and tools/record/migration_tf2.py.

They are written as different people would write them: under names of their own, declared in any
order, from torch's layers or from torchport's.
"""

import torch
from torch import nn
from torch.nn import functional as F

from torchport import nn as tf

ADAM = ("AdamOptimizer", {"learning_rate": 0.01, "epsilon": 1e-4})
MOMENTUM = ("MomentumOptimizer", {"learning_rate": 0.02, "momentum": 0.9})


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Net(nn.Module):
    """Layers declared in the order given, and a function `run(net, x)` that uses them."""

    def __init__(self, run, **layers):
        super().__init__()
        self.run = run
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x):
        return self.run(self, x)


def channels_first():
    return Apply(lambda x: x.movedim(-1, 1))


def freeze(module, *prefixes):
    for name, parameter in module.named_parameters():
        if name.startswith(prefixes):
            parameter.requires_grad_(False)
    return module


def deep_dense():
    hidden = [layer for _ in range(11) for layer in (nn.Linear(3, 3), nn.Tanh())]
    return nn.Sequential(*hidden, nn.Linear(3, 3))


def square_flatten(flatten=lambda x: x.view(x.size(0), -1)):
    def run(net, x):
        x = net.features(x.permute(0, 3, 1, 2).contiguous()).tanh()
        return net.head(net.hidden(flatten(x)).tanh())

    return Net(run, head=nn.Linear(12, 3), hidden=nn.Linear(12, 12), features=nn.Conv2d(2, 2, 1))


def conv_batch_norm():
    return nn.Sequential(
        channels_first(),
        tf.Conv2d(2, 4, 3, 2, padding="same", bias=False),
        nn.BatchNorm2d(4, eps=1e-3, momentum=0.1),
        nn.Tanh(),
        nn.Conv2d(4, 4, 3, padding=1, bias=False),
        tf.BatchNorm2d(4, momentum=0.9),
        nn.Tanh(),
        nn.MaxPool2d(2, 1),
        nn.Flatten(),
        tf.BatchNorm1d(24, momentum=0.9),
        nn.Linear(24, 3),
    )


def slim_scopes():
    def block():
        norm = freeze(nn.BatchNorm2d(3, eps=1e-3, momentum=0.1), "weight")
        return nn.Sequential(nn.Conv2d(3, 3, 3, padding="same", bias=False), norm, nn.Tanh())

    return nn.Sequential(channels_first(), block(), block(), block(), tf.Flatten(), tf.Dense(60, 3))


def depthwise_separable():
    def run(net, x):
        x = net.a(x.movedim(-1, 1)).tanh()
        return net.e(net.d(net.c(net.b(x)).tanh()).tanh().mean((2, 3)))

    return Net(
        run,
        e=nn.Linear(4, 3),
        d=nn.Conv2d(4, 4, 3, padding=1),
        c=nn.Conv2d(16, 4, 1),
        b=nn.Conv2d(4, 16, 3, padding=1, groups=4, bias=False),
        a=nn.Conv2d(2, 4, 3, padding=1, groups=2),
    )


def autoencoder():
    return nn.Sequential(
        Apply(lambda x: F.pad(x.movedim(-1, 1), (0, 1, 0, 1))),
        nn.Conv2d(3, 3, 3, 2),
        nn.Tanh(),
        nn.Flatten(),
        nn.Linear(18, 5),
        nn.Tanh(),
        nn.Linear(5, 18, bias=False),
        tf.BatchNorm1d(18),
        nn.Tanh(),
        nn.Unflatten(1, (3, 2, 3)),
        tf.ConvTranspose2d(3, 3, 3, 2, padding="same"),
        nn.Tanh(),
        nn.Flatten(),
        nn.Linear(72, 3),
    )


def text_convolution():
    return nn.Sequential(
        nn.Embedding(4, 4),
        nn.LayerNorm(4, eps=1e-12),
        nn.Linear(4, 4),
        nn.Tanh(),
        freeze(nn.LayerNorm(4, eps=1e-12), "weight"),
        Apply(lambda x: x.transpose(1, 2)),
        nn.Conv1d(4, 4, 4),
        nn.Tanh(),
        nn.Flatten(),
        nn.Linear(12, 3),
    )


def volume():
    layers = nn.Conv3d(2, 2, 2), nn.Tanh(), nn.ConvTranspose3d(2, 2, 2), nn.Tanh()
    return nn.Sequential(channels_first(), *layers, nn.Flatten(), nn.Linear(72, 3))


def bare_variables():
    """Bare parameters: one square matrix in torch's layout and one in TensorFlow's."""

    def run(net, x):
        x = F.conv2d(x.movedim(-1, 1), net.filters, net.shift).tanh().flatten(1)
        x = F.linear(net.layer(x).tanh(), net.w1, net.b1).tanh()
        return (x @ net.w2 + net.b2).tanh()

    shapes = {
        "w1": [3, 3],
        "b1": [3],
        "w2": [3, 3],
        "b2": [3],
        "filters": [2, 2, 3, 3],
        "shift": [2],
    }
    bare = {name: nn.Parameter(torch.zeros(shape)) for name, shape in shapes.items()}
    return Net(run, layer=nn.Linear(8, 3), **bare)


def residual():
    def normed(inputs, size):
        return nn.Sequential(
            nn.Conv2d(inputs, 3, size, padding="same", bias=False), tf.BatchNorm2d(3)
        )

    def run(net, x):
        x = x.movedim(-1, 1)
        x = net.second(net.first(x).tanh()) + net.skip(x)
        return net.head(F.adaptive_avg_pool2d(x.tanh(), 1).flatten(1))

    return Net(
        run, first=normed(2, 3), second=normed(3, 3), skip=normed(2, 1), head=nn.Linear(3, 3)
    )


def handmade_norm():
    return nn.Sequential(
        channels_first(),
        nn.Conv2d(2, 3, 2, bias=False),
        tf.MaxPool2d(3, 2, padding="same"),
        FrozenStatistics(3, eps=0.01),
        nn.Tanh(),
        tf.AvgPool2d(3, 2, padding="same"),
        nn.Flatten(),
        nn.Linear(12, 3),
    )


class FrozenStatistics(nn.BatchNorm2d):
    def train(self, mode=True):
        return super().train(False)


def two_branches():
    def run(net, x):
        x = x.movedim(-1, 1)
        narrow = net.narrow(x).tanh().reshape(len(x), -1)
        return net.head(torch.cat([net.wide(x).tanh().flatten(1), x.mean((2, 3)), narrow], dim=-1))

    return Net(run, narrow=nn.Conv2d(2, 2, 3), wide=nn.Conv2d(2, 3, 2), head=nn.Linear(24, 3))


def crossed_towers():
    def tower(width):
        layers = nn.Linear(3, width), nn.Tanh(), nn.Linear(width, 4), nn.Tanh(), nn.Linear(4, 3)
        return nn.Sequential(*layers)

    return Net(lambda net, x: -2 * net.wide(x) + net.thin(x), wide=tower(6), thin=tower(5))


def channels_first_graph(flatten=nn.Flatten):
    layers = nn.Conv2d(2, 3, 2), nn.Tanh(), flatten(), nn.Linear(18, 3), nn.Tanh()
    return nn.Sequential(channels_first(), *layers, nn.Linear(3, 3, bias=False))


def attention(epsilon=1e-12):
    block = nn.TransformerEncoderLayer(4, 2, 6, 0.0, layer_norm_eps=epsilon, batch_first=True)
    return nn.Sequential(block, Apply(lambda x: x[:, 0]), nn.Linear(4, 3))


def stacked_lstm():
    lstm = freeze(nn.LSTM(2, 2, num_layers=2, batch_first=True), "bias_hh")
    return Net(lambda net, x: net.head(net.rnn(x)[0][:, -1]), head=nn.Linear(2, 3), rnn=lstm)


def bidirectional_lstm():
    lstm = freeze(nn.LSTM(3, 2, bidirectional=True, batch_first=True), "bias_hh")
    return Net(lambda net, x: net.head(net.rnn(x)[0][:, 1]), rnn=lstm, head=nn.Linear(4, 3))


def projected_lstm():
    lstm = freeze(nn.LSTM(3, 4, proj_size=3, batch_first=True), "bias_hh")
    return Net(lambda net, x: net.rnn(x)[0][:, -1], rnn=lstm)


def keras_lstm():
    return nn.Sequential(
        Apply(lambda x: x // 2 + 2 * (x[:1, :1] // 2)),
        nn.Embedding(4, 2, sparse=True),
        tf.RNN(tf.LSTMCell(2, 3, recurrent_activation="hard_sigmoid")),
    )


def gru():
    return nn.Sequential(tf.RNN(tf.GRUCell(2, 2)), nn.Linear(2, 3))


def convolution_into_rnn():
    def run(net, x):
        rows = net.features(x.movedim(-1, 1)).tanh().permute(0, 2, 1, 3).flatten(2)
        return net.rnn(rows)[1][0]

    rnn = freeze(nn.RNN(6, 3, batch_first=True), "bias_hh")
    return Net(run, rnn=rnn, features=nn.Conv2d(2, 2, 1))


TF1 = {
    deep_dense: ADAM,
    square_flatten: MOMENTUM,
    conv_batch_norm: ("MomentumOptimizer", {**MOMENTUM[1], "use_nesterov": True}),
    slim_scopes: ("RMSPropOptimizer", {"learning_rate": 0.01, "momentum": 0.5}),
    depthwise_separable: ("AdagradOptimizer", {"learning_rate": 0.05}),
    autoencoder: ADAM,
    text_convolution: ADAM,
    volume: ("AdadeltaOptimizer", {"learning_rate": 1.0, "epsilon": 1e-4}),
    bare_variables: MOMENTUM,
    residual: ("RMSPropOptimizer", {"learning_rate": 0.01, "centered": True}),
    handmade_norm: MOMENTUM,
    two_branches: ("FtrlOptimizer", {"learning_rate": 0.1, "l2_regularization_strength": 0.01}),
    crossed_towers: MOMENTUM,
    channels_first_graph: MOMENTUM,
    attention: MOMENTUM,
    stacked_lstm: ADAM,
    bidirectional_lstm: MOMENTUM,
    projected_lstm: MOMENTUM,
    keras_lstm: MOMENTUM,
    gru: ADAM,
    convolution_into_rnn: MOMENTUM,
}


def convolutional():
    return nn.Sequential(
        channels_first(),
        nn.Conv2d(2, 2, 3, padding=1),
        nn.Tanh(),
        tf.BatchNorm2d(2, scale=False),
        nn.Conv2d(2, 4, 3, padding=1, groups=2),
        nn.Tanh(),
        nn.Conv2d(4, 4, 2, groups=4, bias=False),
        nn.Conv2d(4, 4, 1),
        nn.Tanh(),
        nn.BatchNorm2d(4, eps=1e-3, momentum=0.01),
        nn.ConvTranspose2d(4, 4, 2),
        nn.Tanh(),
        nn.Conv2d(4, 4, 2),
        nn.Tanh(),
        nn.Flatten(),
        nn.Linear(80, 3),
    )


def recurrent():
    def run(net, x):
        return net.e(net.d(net.c(net.b(net.a(x))[0])[0]))[0][:, -1]

    return Net(
        run,
        e=nn.RNN(3, 3, batch_first=True),
        d=tf.RNN(tf.GRUCell(3, 3), return_sequences=True),
        c=nn.GRU(4, 3, batch_first=True),
        b=nn.LSTM(4, 2, num_layers=2, bidirectional=True, batch_first=True),
        a=nn.Embedding(4, 4),
    )


def transformer():
    return attention(epsilon=1e-3)


def subclassed():
    return nn.Sequential(nn.Linear(3, 3), nn.Tanh(), *deep_dense())


def stack():
    return nn.Sequential(*(layer for _ in range(3) for layer in (nn.Linear(4, 4), nn.Tanh())))


class Flattening(nn.Module):
    def __init__(self, order):
        super().__init__()
        self.conv, self.head, self.order = nn.Conv2d(2, 5, 1), nn.Linear(60, 4), order

    def forward(self, x):
        return self.head(self.conv(x.permute(0, 3, 1, 2)).permute(self.order).flatten(1))

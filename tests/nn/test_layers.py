import copy
import pickle

import pytest
import torch

from tests.nn.recordings import (
    assert_close,
    build_layer,
    cases,
    channels_first,
    names,
    torch_kernel,
)
from torchport import nn
from torchport_compat.errors import ConfigError


@pytest.mark.parametrize("name", names("layers", "conv", "transposed", "max", "avg", "resize"))
def test_outputs_and_gradients_are_tensorflows(name):
    case, recorded = cases("layers")[name]
    layer = build_layer(name)
    x = channels_first(recorded["x"]).requires_grad_()
    output = layer(x, **case.get("call", {}))
    output.backward(channels_first(recorded["upstream"]))
    assert_close(output, channels_first(recorded["output"]))
    assert_close(x.grad, channels_first(recorded["d_x"]))
    if "kernel" in recorded:
        assert_close(layer.weight.grad, torch_kernel(recorded["d_kernel"]))
        assert_close(layer.bias.grad, recorded["d_bias"])


def with_kernel(layer, values):
    layer.load_state_dict({"weight": torch.tensor([[values]]), "bias": torch.zeros(1)})
    return layer


def test_strided_same_pads_after_the_input():
    layer = with_kernel(nn.Conv1d(1, 1, 3, 2, "same"), [1.0, 1, 1])
    assert layer(torch.tensor([[[0.0, 1, 2, 3]]])).flatten().tolist() == [3, 5]


def test_transposed_same_cuts_the_end():
    layer = with_kernel(nn.ConvTranspose1d(1, 1, 3, 2, "same"), [1.0, 10, 100])
    assert layer(torch.tensor([[[1.0, 2]]])).flatten().tolist() == [1, 10, 102, 20]


def test_same_average_does_not_count_padding():
    assert nn.AvgPool2d(2, 2, "same")(torch.ones(1, 1, 3, 3)).flatten().tolist() == [1] * 4


def test_bilinear_resize_uses_tensorflow_1s_grid():
    image = torch.tensor([[[[0, 1]]]], dtype=torch.uint8)
    assert nn.resize(image, (1, 4)).flatten().tolist() == [0, 0.5, 1, 1]
    assert nn.Resize(scale_factor=(1, 2.0))(image).flatten().tolist() == [0, 0.5, 1, 1]


def test_flatten_feeds_tensorflows_kernel():
    _, recorded = cases("layers")["flatten"]
    dense = nn.Dense(12, 12)
    dense.load_state_dict({"weight": recorded["kernel"].T, "bias": recorded["bias"]})
    assert_close(dense(nn.Flatten()(channels_first(recorded["x"]))), recorded["output"])


def test_channels_last_memory_is_kept_and_flattened_without_a_copy():
    x = torch.randn(2, 3, 16, 16).contiguous(memory_format=torch.channels_last)
    for layer in [
        nn.Conv2d(3, 4, 3, 2, "same"),
        nn.BatchNorm2d(4),
        nn.MaxPool2d(3, 2, "same"),
        nn.AvgPool2d(3, 2, "same"),
    ]:
        x = layer(x)
        assert x.is_contiguous(memory_format=torch.channels_last), layer
    assert nn.Flatten()(x).data_ptr() == x.data_ptr()


@pytest.mark.parametrize(
    ("name", "args", "options"),
    [
        ("Conv2d", (4, 6, 3, 2, 1), {"groups": 2, "padding_mode": "reflect"}),
        ("Conv2d", (4, 6, (2, 3), 1, "same"), {"padding_mode": "circular"}),
        ("ConvTranspose2d", (4, 2, 3, 2, 1, 1), {}),
        ("MaxPool2d", (3, 2, 1), {"ceil_mode": True}),
        ("AvgPool2d", (3, 2, 1), {}),
    ],
)
def test_torchs_arguments_keep_their_meaning(name, args, options):
    ours, stock = getattr(nn, name)(*args, **options), getattr(torch.nn, name)(*args, **options)
    stock.load_state_dict(ours.state_dict())
    x = torch.randn(2, 4, 6, 7)
    assert isinstance(ours, type(stock))
    assert torch.equal(ours(x), stock(x))


@pytest.mark.parametrize("name", names("layers", "initializer"))
def test_initializers_spread_as_tensorflows(name):
    torch.manual_seed(0)
    _, recorded = cases("layers")[name]
    layer = nn.Conv2d(64, 160, 3, kernel_initializer=name.removeprefix("initializer-"))
    assert layer.weight.std().item() == pytest.approx(recorded["std"].item(), rel=0.01)
    assert layer.weight.abs().max().item() == pytest.approx(recorded["peak"].item(), rel=0.01)


@pytest.mark.parametrize("layer", [nn.Dense(200, 100), nn.ConvTranspose1d(200, 100, 1)])
def test_the_default_is_glorot_uniform_and_a_zero_bias(layer):
    assert layer.weight.abs().max().item() == pytest.approx((6 / 300) ** 0.5, rel=0.01)
    assert not layer.bias.any()


@pytest.mark.parametrize(
    ("name", "penalty"),
    [("l1", nn.L1(0.3)), ("l2", nn.L2(0.3)), ("l2-contrib", nn.L2(0.3, halved=True))],
)
def test_penalties_are_tensorflows(name, penalty):
    _, recorded = cases("layers")[name]
    layer = nn.Dense(
        4, 3, kernel_regularizer=penalty, kernel_initializer=lambda w: w.copy_(recorded["x"])
    )
    loss = nn.regularization_loss(layer)
    loss.backward(recorded["upstream"])
    assert_close(loss, recorded["output"])
    assert_close(layer.weight.grad, recorded["d_x"])


def test_penalties_of_all_layers_add_up_and_survive_copying():
    stock = torch.nn.Embedding.from_pretrained(torch.full((2, 2), 3.0))
    nn.add_regularizers(stock, weight=nn.L1(1))
    nn.add_regularizers(stock, weight=nn.L2(1))
    norm = nn.BatchNorm1d(5, center=False, gamma_regularizer=nn.L1(1), beta_regularizer=nn.L1(1))
    net = torch.nn.Sequential(stock, norm, norm)
    for twin in (net, copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
        assert nn.regularization_loss(twin) == 12 + 36 + 5
    assert nn.regularization_loss(nn.Dense(2, 2)) is None


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Conv2d(1, 1, 3, padding="causal"), "'same', 'valid' or numbers"),
        (lambda: nn.ConvTranspose2d(1, 1, 3, 2, "same", 1), "output_size"),
        (
            lambda: nn.ConvTranspose1d(1, 1, 3, 2, "same")(torch.ones(1, 1, 3), [9]),
            r"\[5\] and \[6\]",
        ),
        (lambda: nn.MaxPool2d(2, padding="same", return_indices=True), "return_indices"),
        (lambda: nn.Dense(1, 1, kernel_initializer="glorot"), "Unknown initializer"),
        (lambda: nn.Dense(1, 1, kernel_regularizer=0.01), r"L2\(scale\)"),
        (lambda: nn.add_regularizers(nn.Dense(1, 1), weights=nn.L1()), "Did you mean 'weight'"),
        (lambda: nn.L2(-1), "at least 0"),
        (lambda: nn.BatchNorm2d(1, momentum=99), "momentum"),
        (lambda: nn.Resize(), "size or scale_factor"),
        (lambda: nn.Resize(4, mode="bicubic"), "'bilinear' or 'nearest'"),
        (lambda: nn.resize(torch.ones(3, 3), 4), "height, width"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(ConfigError, match=message):
        make()


def test_a_strided_pointwise_convolution_trains_on_permuted_images():
    # torch's own layer corrupts the heap here, which ends the process.
    layer = nn.Conv2d(3, 6, 1, stride=2)
    images = torch.rand(2, 8, 8, 3)
    for _ in range(20):
        layer.zero_grad()
        layer(images.permute(0, 3, 1, 2)).sum().backward()
    expected = images[:, ::2, ::2].sum((0, 1, 2)).expand(6, 3)
    torch.testing.assert_close(layer.weight.grad[..., 0, 0], expected)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_images_of_one_column_are_convolved_as_wider_ones_are(kind, layout):
    layer, wide = kind(4, 6, (7, 1), (4, 1), "same", groups=2), torch.randn(2, 4, 21, 2)
    column = wide[..., :1].clone(memory_format=layout)
    assert_close(layer(column), layer(wide)[..., :1])
    assert (layer(column).stride(1) == 1) == (layout == torch.channels_last)


def test_resized_images_are_contiguous_unless_another_layout_is_asked_for():
    x = torch.randn(2, 5, 7, 3).permute(0, 3, 1, 2)
    plain, kept = nn.resize(x, (8, 4)), nn.resize(x, (8, 4), memory_format=torch.channels_last)
    assert plain.is_contiguous()
    assert kept.stride(1) == 1
    assert_close(kept, plain)
    assert_close(plain, nn.resize(x.double(), (8, 4)).float())


def test_a_wide_window_gives_torchs_values_and_layout():
    layer, x = nn.Conv2d(3, 4, (3, 21), padding="same"), torch.randn(2, 3, 6, 30)
    assert_close(layer(x), torch.conv2d(x, layer.weight, layer.bias, padding="same"))
    assert layer(x).is_contiguous()

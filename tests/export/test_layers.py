import itertools

import onnx
import pytest
import torch

from tests.export.exported import Branches, export
from torchport import nn
from torchport.export import ExportError, export_onnx


def trained(norm):
    norm(torch.randn(4, norm.num_features, *[3] * (int(type(norm).__name__[-2]))) * 2 + 1)
    return norm


@pytest.mark.parametrize("axes", [1, 2, 3])
def test_same_padding_is_right_at_every_size(axes, tmp_path):
    conv, transposed, most, mean, norm = (
        getattr(nn, f"{kind}{axes}d")
        for kind in ("Conv", "ConvTranspose", "MaxPool", "AvgPool", "BatchNorm")
    )
    layers = [
        conv(2, 4, 3, 2, "same", groups=2),
        transposed(2, 3, 3, 2, "same"),
        most(3, 2, "same"),
        mean(3, 2, "same"),
        trained(norm(2, scale=False, momentum=0.5)),
    ]
    if axes == 1:  # the rarer cases do not depend on the number of axes
        layers += [
            conv(2, 3, 4, 1, "same", bias=False),
            conv(2, 3, 1, 2, "same"),
            conv(2, 3, 2, 3, "same"),
            conv(2, 3, 3, 2, "same", dilation=2),
            conv(2, 3, 3, 2, "same", padding_mode="replicate"),
            transposed(2, 3, 2, 3, "same"),
            transposed(2, 3, 3, 2, "valid"),
            most(2, 3, "same"),
            most(2, 1, "same"),
            mean(2, 3, "same"),
            mean(3, 1, "same"),
            trained(norm(2, center=False, momentum=0.5)),
        ]
    net = Branches(*layers)
    model = export(net, tmp_path, torch.randn(1, 2, *[6] * axes), {"x": range(2, 2 + axes)})
    for sizes in itertools.product([1, 2, 3, 4, 7] if axes < 3 else [1, 4, 5], repeat=axes):
        model.assert_matches(net, torch.randn(3, 2, *sizes) - 2)


class UNet(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Conv2d(2, 3, 3, 2, "same")
        self.up = nn.ConvTranspose2d(3, 2, 3, 2, "same")

    def forward(self, x):
        small = self.down(x)
        return (
            self.up(small, output_size=x.shape) + x,
            nn.resize(small, x.shape[2:], memory_format=torch.channels_last),
            small,
        )


def test_sizes_taken_from_another_tensor_stay_dynamic(tmp_path):
    net = UNet()
    model = export(net, tmp_path, torch.randn(2, 2, 6, 8), {"x": [2, 3]})
    assert model.inputs == {"x": ["batch", 2, "height", "width"]}
    assert model.outputs["output_1"] == ["batch", 2, "height", "width"]
    assert model.outputs["output_3"] == ["batch", 3, "output_3_height", "output_3_width"]
    for size in [(5, 4), (2, 9), (1, 1)]:
        model.assert_matches(net, torch.randn(1, 2, *size))


def test_every_resize_grid_is_right_at_every_size(tmp_path):
    grids = [{}, {"align_corners": True}, {"half_pixel_centers": True}]
    net = Branches(
        *[
            nn.Resize((7, 1), mode=mode, **grid)
            for mode in ("bilinear", "nearest")
            for grid in grids
        ],
        nn.Resize(scale_factor=(2, 1.5)),
    )
    model = export(net, tmp_path, torch.randn(1, 2, 4, 4), {"x": [2, 3]})
    for size in [(1, 1), (3, 5), (21, 6)]:
        model.assert_matches(net, torch.randn(2, 2, *size))


class Mixed(torch.nn.Module):
    """Operators whose form changed between opsets."""

    def __init__(self):
        super().__init__()
        self.image = torch.nn.Sequential(
            nn.Resize(scale_factor=2), nn.Conv2d(2, 4, 2, 3, "same"), nn.AvgPool2d(2, 1, "same")
        )
        self.rnn = nn.RNN(nn.LSTMCell(2, 3))
        self.norm = torch.nn.LayerNorm(3)

    def forward(self, x):
        left, right = self.image(x).softmax(1).mean(2).chunk(2, dim=1)
        return self.norm(self.rnn((left * right).transpose(1, 2))).log_softmax(-1)


@pytest.mark.parametrize("opset", [11, 13, 17, 21])
def test_the_opset_can_be_chosen(opset, tmp_path):
    net = Mixed()
    model = export(net, tmp_path, torch.randn(2, 2, 5, 5), {"x": [3]}, opset=opset)
    assert [(entry.domain, entry.version) for entry in model.model.opset_import] == [("", opset)]
    onnx.checker.check_model(model.model, full_check=True)
    model.assert_matches(net, torch.randn(3, 2, 5, 8))


def test_an_opset_that_lacks_an_operator_says_which(tmp_path):
    with pytest.raises(ExportError, match="HardSwish, which opset 13 lacks"):
        export(torch.nn.Hardswish(), tmp_path, torch.randn(2, 2), opset=13)


def test_stock_attention_exports_with_its_mask(tmp_path):
    layer = torch.nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    mask = torch.tensor([[False, False, True], [False] * 3])
    examples = {"src": torch.randn(2, 3, 4), "src_key_padding_mask": mask}
    model = export(layer, tmp_path, examples, {"src": [1], "src_key_padding_mask": [1]})
    assert model.inputs == {
        "src": ["batch", "length", 4],
        "src_key_padding_mask": ["batch", "length"],
    }
    x, mask = torch.randn(1, 6, 4), torch.arange(6)[None] > 3
    expected = layer.eval()(x, src_key_padding_mask=mask).detach()
    torch.testing.assert_close(model.run(x, mask), [expected])


class AlwaysByTheBatch(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3)

    def forward(self, x):
        return self.norm(self.conv(x), training=True)


def test_a_norm_by_the_batchs_statistics_is_not_folded_away(tmp_path):
    net = AlwaysByTheBatch()
    export(net, tmp_path, torch.randn(2, 2, 4, 4)).assert_matches(net, torch.randn(3, 2, 4, 4))


def test_an_adaptive_pool_over_a_dynamic_axis_is_named(tmp_path):
    net = torch.nn.Sequential(nn.Conv2d(2, 3, 3), torch.nn.AdaptiveAvgPool2d(3))
    example, axes = (torch.randn(1, 2, 14, 14),), {"input": [2, 3]}
    with pytest.raises(ExportError, match=r"AdaptiveAvgPool2d\(3\)"):
        export_onnx(net, tmp_path / "net.onnx", example, dynamic_axes=axes)


def test_a_max_pool_over_one_axis_takes_any_length(tmp_path):
    net = Branches(nn.MaxPool1d(2), torch.nn.MaxPool1d(3, 2, 1))
    model = export(net, tmp_path, torch.randn(2, 3, 7), {"x": [2]})
    model.assert_matches(net, torch.randn(1, 3, 12))

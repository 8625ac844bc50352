"""ResNets, with the layer names of SparseML's own, which its public recipes use."""

from collections import OrderedDict

from torch import Tensor, nn


def _named(**layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(layers))


class Block(nn.Module):
    """Two convolutions, or three around a bottleneck, added to their input."""

    def __init__(self, before: int, width: int, stride: int, *, bottleneck: bool) -> None:
        super().__init__()
        self.outputs = after = 4 * width if bottleneck else width
        shapes = [(before, width, 3, stride), (width, after, 3, 1)]
        if bottleneck:
            shapes = [(before, width, 1, 1), (width, width, 3, stride), (width, after, 1, 1)]
        for number, (inputs, outputs, size, step) in enumerate(shapes, 1):
            self.add_module(f"conv{number}", _convolution(inputs, outputs, size, step))
            self.add_module(f"bn{number}", nn.BatchNorm2d(outputs))
            if number < len(shapes):
                self.add_module(f"act{number}", nn.ReLU())
        self.identity: nn.Module = nn.Identity()
        if (before, stride) != (after, 1):
            conv = _convolution(before, after, 1, stride)
            self.identity = _named(conv=conv, bn=nn.BatchNorm2d(after))

    def forward(self, x: Tensor) -> Tensor:
        *layers, identity = self.children()
        y = x
        for layer in layers:
            y = layer(y)
        return (y + identity(x)).relu()


def resnet(depth: int, classes: int = 1000, width: int = 64) -> nn.Sequential:
    """ResNet-18 or ResNet-50."""
    sections, before = [], width
    for index, count in enumerate({18: (2, 2, 2, 2), 50: (3, 4, 6, 3)}[depth]):
        blocks = []
        for position in range(count):
            stride = 2 if index and not position else 1
            blocks.append(Block(before, width * 2**index, stride, bottleneck=depth == 50))
            before = blocks[-1].outputs
        sections.append(nn.Sequential(*blocks))
    stem = _named(
        conv=_convolution(3, width, 7, 2),
        bn=nn.BatchNorm2d(width),
        act=nn.ReLU(),
        pool=nn.MaxPool2d(3, 2, 1),
    )
    head = _named(
        avgpool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(before, classes)
    )
    return _named(input=stem, sections=nn.Sequential(*sections), classifier=head)


def _convolution(inputs: int, outputs: int, size: int, stride: int) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out")
    return layer

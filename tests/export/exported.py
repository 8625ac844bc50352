"""Looking at a written ONNX file independently of the exporter's own checks."""

import onnx
import onnxruntime
import torch
from torch.utils._pytree import tree_leaves

from torchport import export_onnx


class Exported:
    def __init__(self, path):
        self.model = onnx.load(path)
        self.operators = [node.op_type for node in self.model.graph.node]
        self.weights = {w.name: onnx.numpy_helper.to_array(w) for w in self.model.graph.initializer}
        self.metadata = {entry.key: entry.value for entry in self.model.metadata_props}
        self.inputs, self.outputs = (
            {
                v.name: [d.dim_param or d.dim_value for d in v.type.tensor_type.shape.dim]
                for v in values
            }
            for values in (self.model.graph.input, self.model.graph.output)
        )
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(str(path), options)

    def run(self, *tensors):
        feed = {name: tensor.numpy() for name, tensor in zip(self.inputs, tensors, strict=True)}
        return [torch.tensor(array) for array in self.session.run(None, feed)]

    def assert_matches(self, module, *arguments):
        with torch.no_grad():
            expected = tree_leaves(module.eval()(*arguments))
        torch.testing.assert_close(
            self.run(*tree_leaves(arguments)), expected, atol=2e-5, rtol=1e-5
        )


def export(module, folder, *args, **options):
    return Exported(export_onnx(module, folder / "model.onnx", *args, **options).path)


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Branches(torch.nn.Module):
    """Many layers on one input, because an export costs about as much for one as for all."""

    def __init__(self, *layers):
        super().__init__()
        self.layers = torch.nn.ModuleList(layers)

    def forward(self, x):
        return [layer(x) for layer in self.layers]

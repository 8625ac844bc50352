"""torch's layers with TensorFlow's arithmetic, initializers and regularizers.

Tensors keep torch's layout, `[batch, channels, *space]`, and parameters keep torch's names.
"""

from torchport.nn.batch_norm import BatchNorm1d, BatchNorm2d, BatchNorm3d
from torchport.nn.cells import GRUCell, LSTMCell, RNNCell, StackedRNNCells
from torchport.nn.conv import (
    Conv1d,
    Conv2d,
    Conv3d,
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
)
from torchport.nn.conv_cell import ConvLSTMCell
from torchport.nn.dense import Dense, Flatten
from torchport.nn.pooling import AvgPool1d, AvgPool2d, AvgPool3d, MaxPool1d, MaxPool2d, MaxPool3d
from torchport.nn.recurrent import RNN, Bidirectional
from torchport.nn.regularizers import L1, L2, add_regularizers, regularization_loss
from torchport.nn.resizing import Resize, resize
from torchport.nn.synchronize import synchronize_batch_norm

__all__ = [
    "L1",
    "L2",
    "RNN",
    "AvgPool1d",
    "AvgPool2d",
    "AvgPool3d",
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "Bidirectional",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvLSTMCell",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "Dense",
    "Flatten",
    "GRUCell",
    "LSTMCell",
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
    "RNNCell",
    "Resize",
    "StackedRNNCells",
    "add_regularizers",
    "regularization_loss",
    "resize",
    "synchronize_batch_norm",
]

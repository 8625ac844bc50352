"""Each stock cell becomes named layers. test_models.py holds their outputs to TensorFlow's."""

import ast

import pytest

from tests.helpers.archives import unpacked
from tests.helpers.translations import MODELS, translate_model

# The layers that each model must come out as, and settings that its source must show.
EXPECTED = {
    "basic": "RNN RNNCell",
    "basic-lstm": "RNN LSTMCell forget_bias",
    "bidirectional": "Bidirectional RNN LSTMCell lengths",
    "bidirectional-fused": "Bidirectional RNN LSTMCell lengths",
    "bidirectional-stack": "Bidirectional RNN GRUCell",
    "block-cells": "RNN LSTMCell GRUCell peepholes straight_through",
    "block-fused": "RNN LSTMCell peepholes lengths",
    "cudnn-compatible": "RNN LSTMCell GRUCell gate_recurrent_bias",
    "gru-lengths": "RNN GRUCell lengths",
    "joined-state": "RNN LSTMCell",
    "keras-dropout": "Bidirectional GRUCell LSTMCell RNNCell recurrent_dropout shared_dropout",
    "keras-gru": "RNN GRUCell RNNCell reset_after",
    "keras-lstm": "Bidirectional RNN LSTMCell recurrent_activation",
    "keras-masked": "RNN LSTMCell mask dropout",
    "keras-masked-gru": "RNN GRUCell mask",
    "keras-masked-sequences": "RNN LSTMCell GRUCell mask",
    "keras-reset-after": "Bidirectional RNN GRUCell reset_after",
    "language-model": "RNN LSTMCell",
    "lstm-all-options": "RNN LSTMCell peepholes cell_clip proj_size proj_clip lengths",
    "lstm-lengths": "RNN LSTMCell activation lengths",
    "lstm-peepholes": "RNN LSTMCell peepholes",
    "lstm-projection": "RNN LSTMCell proj_size",
    "stacked-dropout": "RNN LSTMCell lengths",
    "stacked-mixed": "RNN GRUCell LSTMCell RNNCell",
    "static-all-options": "RNN LSTMCell RNNCell peepholes cell_clip proj_size proj_clip",
    "static-bidirectional": "RNN LSTMCell",  # its last output needs just one step backwards
    "static-bidirectional-lengths": "RNN LSTMCell GRUCell peepholes lengths",
    "static-block-cells": "RNN LSTMCell GRUCell",
    "static-gru": "RNN GRUCell",
    "static-lengths": "RNN GRUCell lengths",
    "static-lstm": "RNN LSTMCell",
    "time-major-with-state": "RNN LSTMCell return_state",
    "wrappers": "RNN GRUCell Dense lengths",
}


@pytest.mark.parametrize("name", EXPECTED)
def test_stock_cells_become_layers_and_leave_no_loop(name, tmp_path):
    report = translate_model(unpacked(MODELS) / f"rnn-{name}", tmp_path, check=False)
    nodes = list(ast.walk(ast.parse((tmp_path / "model.py").read_text())))
    words = {getattr(node, "attr", None) or getattr(node, "arg", None) for node in nodes}
    assert set(EXPECTED[name].split()) <= words
    assert not [node for node in nodes if isinstance(node, ast.For | ast.While)]
    assert sum(layer.weights for layer in report.layers) == report.weights

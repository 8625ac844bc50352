"""The networks, data and recipes of the recorded compression runs. The tests use them too."""

import textwrap
from typing import NamedTuple

import numpy as np
import torch
import yaml
from torch import nn

STEPS_PER_EPOCH, BATCH_SIZE, CLASSES = 4, 8, 4


class Convolutional(nn.Module):
    """Each kind of fused block, a lone batch norm, and layers that only one form quantizes."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU())
        self.body = nn.Sequential(
            nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 1), nn.ReLU()
        )
        self.pool = nn.AvgPool2d(2)
        self.head = nn.Sequential(nn.Flatten(), nn.Linear(16, 8), nn.LeakyReLU(), nn.Linear(8, 4))

    def forward(self, x):
        x = self.stem(x)
        return self.head(self.pool(x + self.body(x)))


class Textual(nn.Module):
    def __init__(self):
        super().__init__()
        self.embeddings = nn.Sequential(nn.Embedding(12, 8), nn.LayerNorm(8))
        self.encoder = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Sigmoid())
        self.classifier = nn.Linear(8, CLASSES)

    def forward(self, x):
        return self.classifier(self.encoder(self.embeddings(x)).mean(1))


class Dense(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.out = nn.Linear(8, 12), nn.Linear(12, CLASSES)

    def forward(self, x):
        return self.out(self.fc(x).tanh())


class TwoHeads(Dense):
    def forward(self, x):
        hidden = self.fc(x).tanh()
        return {"logits": self.out(hidden), "spans": hidden.reshape(-1, 2, 6), "hidden": hidden}


# A weight that sets a symmetric range lies half way between two codes, so its last digit decides.
# In doubles that digit is the same on every processor, once the observer has rounded to a float.
class DoubleConvolutional(Convolutional):
    dtype = torch.float64


class DoubleTextual(Textual):
    dtype = torch.float64


def dtype_of(kind):
    return getattr(kind, "dtype", torch.float32)


def build(kind, seed=0):
    """A network whose weights do not depend on torch's version."""
    network, random = kind(), np.random.RandomState(seed)
    with torch.no_grad():
        for parameter in network.parameters():
            parameter.mul_(parameter.dim() == 1 and bool((parameter == 1).all()))
            parameter.add_(torch.tensor(random.normal(0, 0.3, parameter.shape)).float())
    return network.to(dtype_of(kind))


def batches(kind):
    random = np.random.RandomState(1)

    def features():
        if issubclass(kind, Textual):
            return torch.tensor(random.randint(12, size=(BATCH_SIZE, 5)))
        shape = (2, 6, 6) if issubclass(kind, Convolutional) else (8,)
        return torch.tensor(random.normal(size=(BATCH_SIZE, *shape))).to(dtype_of(kind))

    labels = torch.tensor(random.randint(CLASSES, size=(STEPS_PER_EPOCH, BATCH_SIZE)))
    return [(features(), each) for each in labels]


def task_loss(outputs, labels):
    logits = outputs["logits"] if isinstance(outputs, dict) else outputs
    return nn.functional.cross_entropy(logits, labels)


def make_optimizer(parameters):
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.9)


class Case(NamedTuple):
    network: type
    modifiers: list
    epochs: int = 5
    samples_gradients: bool = False

    @property
    def recipe(self):
        """The modifiers with a key to a line, which is all that SparseML reads."""
        text = "modifiers:\n"
        for name, keys in (modifier.split(" ", 1) for modifier in self.modifiers):
            lines = yaml.safe_dump(yaml.safe_load(keys), sort_keys=False)
            text += f"  - !{name}\n" + textwrap.indent(lines, "    ")
        return text


def quantization(network, keys):
    doubled = {Convolutional: DoubleConvolutional, Textual: DoubleTextual}[network]
    return Case(doubled, [f"QuantizationModifier {{{keys}}}"])


FREEZING = "start_epoch: 1, disable_quantization_observer_epoch: 2.6, freeze_bn_stats_epoch: 3.5"
QUANTIZATION = {
    "legacy": quantization(Convolutional, f"{FREEZING}, quantize_embeddings: true"),
    "legacy_submodules": quantization(
        Convolutional, f"{FREEZING}, submodules: [stem, head], quantize_conv_activations: false"
    ),
    "legacy_unfused": quantization(
        Convolutional, f"{FREEZING}, model_fuse_fn_name: no_fuse, exclude_batchnorm: false"
    ),
    "legacy_bits": quantization(
        Convolutional, "start_epoch: 0, weight_bits: 4, activation_bits: 6"
    ),
    "legacy_reduced": quantization(
        Convolutional, "reduce_range: true, weight_qconfig_kwargs: {observer: minmaxobserver}"
    ),
    "legacy_tensorrt": quantization(Convolutional, f"{FREEZING}, tensorrt: true"),
    # Where `submodules` covers an embedding, 1.7 alone makes its weights symmetric.
    "legacy_text": quantization(Textual, "start_epoch: 0.6, quantize_embeddings: false"),
    "legacy_text_excluded": quantization(
        Textual,
        "submodules: [embeddings, encoder, classifier], exclude_module_types: [LayerNorm, Tanh], "
        "quantize_linear_activations: 0, quantize_embedding_activations: 0, quantize_embeddings: 0",
    ),
    "legacy_text_outside": quantization(Textual, "submodules: [encoder]"),
    "legacy_no_linear": quantization(
        Textual, "exclude_module_types: [Linear], quantize_embeddings: false"
    ),
    "scheme": quantization(Convolutional, f"{FREEZING}, strict: true"),
    "scheme_channels": quantization(
        Convolutional,
        f"{FREEZING}, ignore: [pool, LeakyReLU], "
        "scheme: {weights: {symmetric: true, strategy: channel}, output_activations: {}}, "
        "scheme_overrides: {head: {weights: {num_bits: 4}}, head.3: {input_activations: null}}",
    ),
    "scheme_block_names": quantization(
        Convolutional,
        "scheme_overrides: {ConvBnReLU2d: {weights: {num_bits: 3, symmetric: true}}, "
        "Conv2d: {input_activations: null}, Linear: {weights: null}}",
    ),
    "scheme_tensorrt": quantization(Convolutional, "start_epoch: 1, scheme: tensorrt"),
    "scheme_text": quantization(
        Textual,
        "ignore: [LayerNorm], scheme_overrides: {Embedding: {input_activations: null, "
        "weights: {num_bits: 8, symmetric: false}}}",
    ),
}

DISTILLATION = {
    "distillation": Case(Dense, ["DistillationModifier {start_epoch: 0}"]),
    "distillation_span": Case(
        TwoHeads,
        [
            "DistillationModifier {start_epoch: 0.6, end_epoch: 3, hardness: 0.9, temperature: 5, "
            "distill_output_keys: [logits, spans]}"
        ],
    ),
    "distillation_all_outputs": Case(TwoHeads, ["DistillationModifier {hardness: 1.0}"]),
}

ALL = "params: __ALL_PRUNABLE__"
GRADUAL = "init_sparsity: 0.2, final_sparsity: 0.7, start_epoch: 1, end_epoch: 4"
OBS = f"OBSPruningModifier {{{ALL}, {GRADUAL}, num_grads: 4, damp: 1.0e-4, "
MFAC = f"MFACPruningModifier {{{GRADUAL}, update_frequency: 1, damp: 1.0e-4, "
ACDC = f"ACDCPruningModifier {{{ALL}, compression_sparsity: 0.7, update_frequency: 1, "
PRUNING = {
    "two_of_four": Case(
        Dense,
        [
            f"GMPruningModifier {{{ALL}, init_sparsity: 0.5, final_sparsity: 0.5, start_epoch: 1, "
            "end_epoch: 3, update_frequency: 1, mask_type: '2:4'}"
        ],
    ),
    "acdc": Case(Dense, [ACDC + "start_epoch: 1, end_epoch: 6}"], 7),
    "acdc_by_layer": Case(
        Convolutional,
        [
            ACDC + "start_epoch: 0, end_epoch: 4, global_sparsity: false, mask_type: block4, "
            "momentum_buffer_reset: false, leave_enabled: false}"
        ],
    ),
    "obs": Case(Convolutional, [OBS + "update_frequency: 0.7, fisher_block_size: 10}"], 5, True),
    "obs_blocks": Case(
        Dense,
        [
            OBS + "update_frequency: 1, fisher_block_size: 8, mask_type: block4, "
            "num_recomputations: 2, global_sparsity: false}"
        ],
        samples_gradients=True,
    ),
    "obs_defaults": Case(
        Dense, [f"OBSPruningModifier {{{ALL}, {GRADUAL}, update_frequency: 1}}"], 5, True
    ),
    "mfac": Case(Dense, [MFAC + f"{ALL}, num_grads: 3, fisher_block_size: 20}}"]),
    "mfac_sampled": Case(
        Convolutional,
        [MFAC + f"{ALL}, num_grads: 4, fisher_block_size: 3, use_gradient_buffering: false}}"],
        samples_gradients=True,
    ),
    "mfac_table": Case(
        Dense,
        [
            "MFACPruningModifier {params: [], init_sparsity: 0.1, start_epoch: 1, end_epoch: 4, "
            "final_sparsity: {0.5: [out.weight], 0.75: [fc.weight]}, update_frequency: 1, "
            "num_grads: {0.0: 2, 0.3: 3, 0.6: 4}, fisher_block_size: 32, mask_type: block4}"
        ],
    ),
}

# torchport's magnitude pruning follows these two only with `timing: after_backward`.
MAGNITUDE = Case(Dense, [f"GMPruningModifier {{{ALL}, {GRADUAL}, update_frequency: 0.5}}"])
WHOLE = Case(
    DoubleConvolutional,
    [
        *MAGNITUDE.modifiers,
        "DistillationModifier {hardness: 0.7}",
        "QuantizationModifier {start_epoch: 4.5, freeze_bn_stats_epoch: 5.5, tensorrt: false}",
    ],
    epochs=7,
)
# M-FAC samples only because it is given data.
GIVEN_DATA = Case(Dense, [MFAC + f"{ALL}, num_grads: 4, fisher_block_size: 20}}"], 5, True)
WITH_OPTIONS = {"magnitude": MAGNITUDE, "whole": WHOLE, "mfac_given_data": GIVEN_DATA}

CASES = {**QUANTIZATION, **DISTILLATION, **PRUNING, **WITH_OPTIONS}

"""Distill a small BERT while OBS prunes it, quantize it, and run it in ONNX Runtime.

    pip install transformers
    python tools/check_distilled_bert.py

The task is made up, and the teacher is trained here, so nothing is downloaded. The student learns
from the teacher alone.
"""

import os
import sys
import tempfile
from pathlib import Path

import lightning
import torch
from _compressed import judge
from torch.utils.data import DataLoader, StackDataset

import torchport

WORDS, LENGTH, CLASSES = 40, 12, 4
RECIPE = """
modifiers:
  - !EpochRangeModifier
    end_epoch: 8
  - !LearningRateFunctionModifier
    lr_func: linear
    init_lr: 1e-3
    final_lr: 1e-5
    end_epoch: 8
  - !DistillationModifier
    hardness: 1.0
    temperature: 2.0
    distill_output_keys: [logits]
  - !OBSPruningModifier
    params: ['re:bert.encoder.layer.*(query|key|value|dense).weight']
    init_sparsity: 0.5
    final_sparsity: 0.8
    start_epoch: 2
    end_epoch: 4
    update_frequency: 1
    mask_type: block4
    num_grads: 64
    fisher_block_size: 16
    grad_sampler_kwargs: {batch_size: 8}
  - !QuantizationModifier
    start_epoch: 6
    disable_quantization_observer_epoch: 7
    submodules: [bert.embeddings, bert.encoder, bert.pooler, classifier]
    exclude_module_types: [LayerNorm, Tanh]
    quantize_linear_activations: false
"""


class Classifier(lightning.LightningModule):
    def __init__(self, width: int) -> None:
        super().__init__()
        os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
        from transformers import BertConfig, BertForSequenceClassification

        config = BertConfig(
            vocab_size=WORDS,
            hidden_size=width,
            intermediate_size=4 * width,
            num_hidden_layers=2,
            num_attention_heads=4,
            max_position_embeddings=LENGTH,
            num_labels=CLASSES,
        )
        self.model = BertForSequenceClassification(config)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=input_ids, attention_mask=attention_mask).logits

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return self.model(**batch).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-3)


def sentences(count: int) -> dict[str, torch.Tensor]:
    """Words at random, among which one of the first few gives the class."""
    labels, lengths = torch.randint(CLASSES, (count,)), torch.randint(4, LENGTH + 1, (count, 1))
    words = torch.randint(1 + CLASSES, WORDS, (count, LENGTH))
    words.scatter_(1, (torch.rand(count, 1) * lengths).long(), 1 + labels[:, None])
    mask = (torch.arange(LENGTH) < lengths).long()
    return {"input_ids": words * mask, "attention_mask": mask, "labels": labels}


def fit(module: Classifier, epochs: int, *callbacks: lightning.Callback) -> None:
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=epochs, callbacks=[*callbacks], **quiet
    )
    trainer.fit(module, DataLoader(StackDataset(**sentences(1024)), 32, shuffle=True))


def main() -> int:
    torch.manual_seed(0)
    teacher, student = Classifier(96), Classifier(64)
    fit(teacher, 4)
    callback = torchport.RecipeCallback(RECIPE, teacher=teacher.model)
    fit(student, -1, callback)
    zeros = sum(int((~mask).sum()) for mask in callback.masks.values())
    inputs = sentences(500)
    labels = inputs.pop("labels")
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        examples = {name: x[:8] for name, x in inputs.items()}
        lengths = {name: {1: "length"} for name in inputs}
        report = torchport.export_onnx(student, Path(folder, "bert.onnx"), examples, lengths)
        return judge(report, inputs, student.eval()(**inputs), labels, zeros=zeros, accuracy=0.95)


if __name__ == "__main__":
    sys.exit(main())

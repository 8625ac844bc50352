"""A BaseModel on the digits: train with validation, save, then load for prediction alone."""

import logging
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F

import torchport
from torchport import Mode, nn
from torchport.demo import load_digits


class DigitsModel(torchport.BaseModel):
    input_spec = {"image": {"shape": [None, 1, 8, 8], "type": torch.float32}}
    required_config_keys = ["channels"]
    default_config = {"weight_decay": 1e-4}

    def _build(self, channels, weight_decay, **config):
        self.conv = nn.Conv2d(1, channels, 3, stride=2, padding="same", bias=False)
        self.norm = nn.BatchNorm2d(channels, momentum=0.9)
        self.flatten = nn.Flatten()
        self.fc = nn.Dense(16 * channels, 10, kernel_regularizer=nn.L2(weight_decay))

    def _model(self, inputs, mode, **config):
        logits = self.fc(self.flatten(self.norm(self.conv(inputs["image"])).relu()))
        if mode == Mode.TRAIN:
            return {"logits": logits}
        return {"probabilities": logits.softmax(-1), "digit": logits.argmax(-1)}

    def _loss(self, outputs, inputs, **config):
        return F.cross_entropy(outputs["logits"], inputs["label"])

    def _metrics(self, outputs, inputs, **config):
        return {"accuracy": (outputs["digit"] == inputs["label"]).float().mean()}


def main(folder):
    torch.manual_seed(0)
    images, labels = load_digits()
    parts = {"training": slice(1200), "validation": slice(1200, 1500), "test": slice(1500, None)}
    data = {name: {"image": images[at, None], "label": labels[at]} for name, at in parts.items()}

    config = {"channels": 16, "batch_size": 50, "eval_batch_size": 100, "learning_rate": 0.01}
    with DigitsModel(data, **config) as model:
        model.fit(300, validation_interval=100, output_dir=folder)
        model.save(folder / "model.ckpt")
        accuracy = model.evaluate("test")["accuracy"]

    with DigitsModel(channels=16) as model:
        model.load(folder)
        digit = model.predict({"image": images[-1, None]}, keys="digit")
    print(f"Test accuracy {accuracy:.3f}. The last image, of a {labels[-1]}, is read as {digit}.")


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("torchport").setLevel(logging.INFO)
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))

import runpy
from pathlib import Path

import numpy as np
from PIL import Image

from torchport.demo import load_digits


def test_the_gan_draws_the_digits_that_it_is_asked_for(tmp_path):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/edflow_gan.py"))
    example["main"](tmp_path, steps=2000)

    images, labels = load_digits()

    def share_recognized(step):
        picture = np.asarray(Image.open(tmp_path / f"samples_{step:07}.png"))[::6, ::6, 0] / 255
        samples = (
            picture.reshape(10, 10, 10, 10).swapaxes(1, 2)[..., 1:9, 1:9].reshape(100, 1, 8, 8)
        )
        nearest = np.square(samples - images).sum(axis=(2, 3)).argmin(1)
        return np.mean(labels[nearest] == np.arange(100) % 10)

    assert share_recognized(0) < 0.3
    assert share_recognized(2000) > 0.8

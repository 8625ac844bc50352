"""Store scikit-learn's copy of the UCI digits (Alpaydin and Kaynak, CC BY 4.0) for the demo."""

from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

if __name__ == "__main__":
    digits = load_digits()
    np.savez_compressed(
        str(Path(__file__).resolve().parents[2] / "torchport/demo/data/digits.npz"),
        images=digits.images.astype(np.uint8),
        labels=digits.target.astype(np.uint8),
    )

"""The UCI handwritten digits (E. Alpaydin and C. Kaynak, CC BY 4.0), as scikit-learn ships them."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

DATA = Path(__file__).parent / "data"


def load_digits() -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """Load the 1,797 handwritten digits that the bundled run was trained and tested on.

    Returns:
        The images, scaled to [0, 1], and their class indices.

    Example:
        >>> images, labels = load_digits()
        >>> images.shape, labels[:3]
        ((1797, 8, 8), array([0, 1, 2]))
    """
    with np.load(DATA / "digits.npz") as digits:
        return digits["images"].astype(np.float32) / 16, digits["labels"].astype(np.int64)

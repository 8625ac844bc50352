"""How far compressed data may expand, wherever it is read."""

# It may always expand to the first size, and past it by at most the second factor.
FREE_BYTES = 256 * 2**20
MAX_FACTOR = 200


def expands_too_far(stored: int, expanded: int) -> bool:
    """Whether `stored` bytes that claim to hold `expanded` bytes are a decompression bomb."""
    return expanded > max(FREE_BYTES, MAX_FACTOR * stored)

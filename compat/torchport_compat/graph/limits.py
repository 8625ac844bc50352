"""The bounds within which a graph is read."""

MAX_NODES = 1_000_000  # with those of its functions
MAX_BINARY_BYTES = 2**31 - 1  # protobuf's own limit
MAX_TEXT_BYTES = 256 * 2**20
MAX_OUTPUTS = 100_000  # of one node
MAX_CONSTANT_BYTES = 2**32  # one stored value can stand for a whole tensor

"""The bounds within which a checkpoint is read. Each lies far above any real file."""

MAX_INDEX_BYTES = 256 * 2**20  # a whole index, decompressed and with its names written out
MAX_TENSORS = 2_000_000
MAX_NAME_BYTES = 16 * 2**10
MAX_RANK = 32
MAX_ELEMENTS = 2**48
MAX_BLOCK_BYTES = 2**31 + 2**20  # a V1 block ends in one protobuf message, of 2 GiB at most
MAX_CONFIG_BYTES = 64 * 2**20

# What the HDF5 library may take to list a file: in all, and of processor time for each entry.
MAX_HDF5_BYTES = 384 * 2**20
MAX_HDF5_SECONDS = 3.0

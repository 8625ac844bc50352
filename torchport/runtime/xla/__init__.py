"""Training on XLA. Nothing here imports torch-xla until it is used.

`devices` talks to torch-xla, `plugins` adapts Lightning, `processes` starts one process per TPU
chip, and `joining` makes the batches that SPMD splits.
"""

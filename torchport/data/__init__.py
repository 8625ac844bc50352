"""Input: arrays, batches, and each rank's shard of an epoch."""

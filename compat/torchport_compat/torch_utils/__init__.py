"""Helpers on plain torch modules and tensors, for every package above."""

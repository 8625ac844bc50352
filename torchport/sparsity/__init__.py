"""Pruning masks, and the names and layouts of the parameters that they cover."""

"""`Model`, the Keras-style class of tensorlib: `compile`, `fit`, `evaluate` and `predict`."""

"""Functions that are copied into generated files, for ops that take more than one line."""

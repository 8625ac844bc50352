"""The networks and single ops that `graphs.py` and `graph_ops.py` record for the translator."""

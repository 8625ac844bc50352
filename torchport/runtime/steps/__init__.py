"""How batches become steps: by Lightning's automatic optimization, or by hand."""

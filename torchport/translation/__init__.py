"""From a TensorFlow graph to PyTorch source, in stages. `pipeline` puts them in a row."""

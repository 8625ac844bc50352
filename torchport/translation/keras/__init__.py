"""Keras models as graphs: the configuration is followed layer by layer, with no Keras installed."""

from torchport.translation.keras.graph import keras_graph

__all__ = ["keras_graph"]

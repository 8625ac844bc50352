"""What each of Keras's layers computes. Importing a family's file enters it in the table."""

from torchport.translation.keras.layers import (  # noqa: F401
    activations,
    attention,
    convolutions,
    core,
    merging,
    noise,
    normalizations,
    operations,
    pooling,
    preprocessing,
    recurrent,
    reshaping,
    wrappers,
)

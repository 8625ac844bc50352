"""What `compile` told a Keras model, as a plan and then as the source of `training.py`."""

"""Native checkpoints: what they hold, their files, and the model directory."""

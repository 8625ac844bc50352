"""What a training op does, and the Lightning module that does the same."""

"""Several processes: starting them, and exchanging values between them."""

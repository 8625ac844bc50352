"""Where a module's settings differ from those that the checkpoint records."""

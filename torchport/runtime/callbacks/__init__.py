"""The callbacks that save, report on and resume a run."""

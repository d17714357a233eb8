"""The training loop and the run folder that every method shares."""

"""The generative methods, each its networks and a loss, and their recipes."""

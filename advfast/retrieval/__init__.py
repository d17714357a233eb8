"""Hamming search and retrieval metrics."""

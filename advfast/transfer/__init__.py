"""Targeted transfer attacks on image classifiers."""

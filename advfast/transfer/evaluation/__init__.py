"""Scoring attacks on victims, and the results."""

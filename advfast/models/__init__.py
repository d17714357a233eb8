"""Classifiers, their frozen form, and generators."""

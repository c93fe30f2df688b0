"""Generates inference.py from a template, a model's signature and the user's settings."""

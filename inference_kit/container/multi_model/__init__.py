"""Isolates the archives of a multi-model endpoint, which one process imports."""

"""Reads and analyzes a SavedModel on disk, without TensorFlow."""

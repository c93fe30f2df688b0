"""Exports a Keras file or a Hugging Face model directory as a SavedModel."""

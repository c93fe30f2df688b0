"""Reads the config files of a Hugging Face model directory, without importing Transformers."""

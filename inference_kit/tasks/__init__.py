"""Functions for user scripts: top-k, tokenization, entities and audio decoding."""

"""Text descriptions of a signature, logit detection and sample files."""

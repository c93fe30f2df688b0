"""Dtypes, signatures, and conversion of a request's values to tensors. No module does I/O."""

"""The contents of an archive: opening a MODEL, selecting files, packing and unpacking."""

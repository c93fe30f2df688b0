"""One module or package per media type, with its decoder and encoder. No I/O."""

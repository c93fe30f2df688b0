"""The Python packages that are bundled with a script: the kit, and wheels for the image."""

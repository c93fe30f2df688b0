"""An emulator of the container's Python service.

It runs in the script's process, so it imports nothing of the kit: the archive bundles its own copy.
"""

"""The `package` command: validates the contents of an archive, then writes model.tar.gz."""

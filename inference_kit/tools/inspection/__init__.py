"""The report of the `inspect` command."""

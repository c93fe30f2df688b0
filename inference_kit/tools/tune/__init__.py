"""The `tune` command: measures serving settings and records the fastest."""

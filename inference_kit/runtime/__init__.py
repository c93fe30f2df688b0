"""Services for every layer: the request scope, memory limits, threads, logging and settings."""

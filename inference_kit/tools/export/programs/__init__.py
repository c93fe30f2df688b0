"""Modules that run in an exporter environment. The CLI process never imports them."""

"""Load and faults, under real gunicorn."""

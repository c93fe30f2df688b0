"""Integration with AWS's container: falcon, gunicorn, warm-up, REST and multi-model imports."""

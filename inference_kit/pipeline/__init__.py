"""The request pipeline: immutable values that pass through the stages in `stages.py`."""

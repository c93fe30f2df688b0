"""Batch transform: SageMaker's splitting rules, and their local emulation."""

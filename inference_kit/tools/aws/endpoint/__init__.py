"""Endpoint lifecycle: `state` reads it, `plan` computes its new spec, `deploy` applies that."""

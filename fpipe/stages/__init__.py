"""Stages: pytrees, reducers, microbatches, random keys and the split vjp."""

"""Pipelines, their sources, and the operations on them."""

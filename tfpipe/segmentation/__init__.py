"""Masks for whole scans from a model that was trained on their patches or slices, and scores."""

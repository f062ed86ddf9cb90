"""Token sequences in batches of like length."""

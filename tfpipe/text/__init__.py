"""Token sequences, in batches of like length or packed into rows."""

from tfpipe.text.masks import attention_mask, pool

__all__ = ["attention_mask", "pool"]

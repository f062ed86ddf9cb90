"""Text pipelines, and the functions that a model needs for packed texts."""

from tfpipe.text.masks import attention_mask, pool

__all__ = ["attention_mask", "pool"]

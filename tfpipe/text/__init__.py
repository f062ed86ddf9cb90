"""Text pipelines, and the functions that a model needs for their batches."""

from tfpipe.text.masks import attention_mask, pool
from tfpipe.text.transformers_call import for_transformers

__all__ = ["attention_mask", "for_transformers", "pool"]

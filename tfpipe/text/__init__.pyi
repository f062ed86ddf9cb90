from .masks import attention_mask as attention_mask
from .masks import pool as pool
from .transformers_batches import for_transformers as for_transformers

"""Atomic writes, the cache, and which job owns a folder."""

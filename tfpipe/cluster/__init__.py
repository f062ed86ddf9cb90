"""Starting jobs well, and finding out why one is slow."""

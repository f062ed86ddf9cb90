"""`from_images`: photographs in class folders, tables, tars and records."""

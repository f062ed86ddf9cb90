"""Reading, writing and inspecting TFRecord files."""

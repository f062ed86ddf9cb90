"""A volume and its geometry: read, resample, normalise and write."""

"""From a path and options to a lazy checkpoint."""

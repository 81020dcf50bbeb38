"""The way from a source to a result: open, transform, lower, write, verify."""

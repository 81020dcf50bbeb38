"""Transforms for the checkpoints of one project, such as Trax, or of an old version of Flax."""

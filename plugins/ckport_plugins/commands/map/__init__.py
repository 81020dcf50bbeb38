"""ckport map: a draft of the map between two checkpoints."""

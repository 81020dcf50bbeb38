"""From a checkpoint to verified files in their place."""

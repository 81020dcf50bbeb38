"""Looking at the values in checkpoints: differences and statistics."""

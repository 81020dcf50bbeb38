"""What a plugin implements and how it is registered. It knows nothing of how bytes move."""

"""How plugins are found, described, configured and called."""

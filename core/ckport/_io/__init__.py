"""Files and the moving of bytes. It knows nothing of formats or runs."""

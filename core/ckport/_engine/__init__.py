"""Reading, transforming, writing and comparing. It knows no particular format, store or command."""

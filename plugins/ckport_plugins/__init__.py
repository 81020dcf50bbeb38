"""The built-in plugins. They use nothing that another package could not."""

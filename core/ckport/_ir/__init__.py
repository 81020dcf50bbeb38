"""The intermediate representation: paths, dtypes, tensors and the checkpoint. It knows nothing of files or plugins."""

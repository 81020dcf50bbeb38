"""The intermediate representation: paths, lazy bytes, tensors and the checkpoint that holds them."""

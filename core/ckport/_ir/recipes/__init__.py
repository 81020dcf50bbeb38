"""How a derived tensor's bytes are described, and how they are read.

A *block* is stored bytes: any `Data`. A *piece* says that a box of a tensor is a strided view of a block. Rearranging
a tensor rewrites its pieces, and a computation is a node over other recipes.

    pieces       the geometry of boxes and pieces
    gather       a tensor's bytes as a list of pieces
    rearranging  transpose, slice, flip and concat, as rewrites of that list
    computing    functions of tensors
    copying      from a block to an array, in the block's own order
    blocks       which pieces are read in place, which as a stream, and which through a temporary file
    tiles        a tensor's bytes, put together in bounded memory
    planning     all the reading of one operation
"""

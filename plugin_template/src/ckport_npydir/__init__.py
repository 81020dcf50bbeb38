"""Registration runs at every start of ckport, so it names the code and imports none of it."""

import ckport

CKPORT_CONTRACT = 2  # an older ckport declines the plugin, and says why


@ckport.hookimpl
def ckport_register(registry: ckport.Registry) -> None:
    registry.add_format(
        "npydir", "ckport_npydir.format:Directory", summary="a directory of .npy files", suffixes=[".npydir"]
    )
    registry.add_transform("npydir-scale", "ckport_npydir.transform:scale", summary="multiply tensors by a number")
    # A pickle holds a namedtuple's values but not its field names.
    registry.add_pickle_type("npydir_lab.Moments", fields=["mean", "variance"])

"""The built-in frameworks."""

import ckport


@ckport.hookimpl
def ckport_register(registry: ckport.Registry) -> None:
    pass

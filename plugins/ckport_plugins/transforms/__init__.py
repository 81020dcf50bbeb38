"""The built-in transforms."""

import ckport


@ckport.hookimpl
def ckport_register(registry: ckport.Registry) -> None:
    pass

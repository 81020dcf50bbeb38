"""The built-in frameworks."""

import ckport


@ckport.hookimpl
def ckport_register(registry: ckport.Registry) -> None:
    registry.add_filesystem(
        "gfile",
        "ckport_plugins.frameworks.gfile:GFileSystem",
        summary="tf.io.gfile, for gfile+SCHEME:// and the schemes that only it knows",
        requires=["tensorflow"],
        extra="tensorflow",
    )

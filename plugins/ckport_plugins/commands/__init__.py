"""The built-in commands beside the core's own."""

import ckport


@ckport.hookimpl
def ckport_register(registry: ckport.Registry) -> None:
    registry.add_command(
        "migrate", f"{__name__}.migrate.command:Migrate", summary="bring every checkpoint in a manifest up to date"
    )
    with registry.yielding():
        registry.add_command("map", f"{__name__}.map.command:DraftMap", summary="draft a map between two checkpoints")
    registry.add_matcher("structure", "ckport_plugins.matching:pair_paths")
    registry.add_command(
        "new-plugin", f"{__name__}.new_plugin:NewPlugin", summary="start a plugin package from the template"
    )

collect_ignore = ["run_apax.py", "run_dopamine.py"]  # programs for the overlays, which have no doctests

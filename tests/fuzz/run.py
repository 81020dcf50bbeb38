"""Fuzz one parser: python tests/fuzz/run.py TARGET [libFuzzer options]. Needs `pip install atheris`."""

import sys
import tempfile
from pathlib import Path

import atheris


def main():
    sys.path[0] = str(Path(__file__).resolve().parent.parent)
    with atheris.instrument_imports(include=["ckport", "ckport_plugins"]):
        import ckport
        from fuzz import targets

        for entry in ckport.Registry().formats.values():
            entry.load()
    targets.pass_checksums(setattr)
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as seeds:
        target = targets.Target(sys.argv[1], scratch)
        for number, seed in enumerate(target.seeds):
            Path(seeds, str(number)).write_bytes(seed)
        bounds = ["-max_total_time=600", "-timeout=20", "-rss_limit_mb=1024", "-max_len=20000"]
        atheris.Setup([sys.argv[0], *bounds, *sys.argv[2:], seeds], lambda given: target(given) and None)
        atheris.Fuzz()


if __name__ == "__main__":
    main()

"""Code shared by the accepted_* recipes, which have a library judge what accepted_ports.py has left in WORK."""
import json
import sys
import traceback
from pathlib import Path
from types import SimpleNamespace

import numpy as np

RECORD = Path(__file__).resolve().parents[2] / "maps" / "accepted.json"


def recorded():
    return json.loads(RECORD.read_text())


def judge(namings, by, outputs, tolerance=2e-5):
    """`outputs(port)` gives the library's outputs, by their names in io.npz. Ports that agree are recorded, and not run again."""
    for file in sorted(Path(sys.argv[1]).resolve().glob("*/case.json")):
        made = json.loads(file.read_text())
        model, naming, *settings = made["case"].split()
        if naming not in namings or recorded().get(made["case"], {}).get("digest") == made["digest"]:
            continue
        config = json.loads((file.parent / "hf/config.json").read_text())
        port = SimpleNamespace(model=model, settings=dict(each.split("=") for each in settings), path=file.parent / made["ported"],
                               config=SimpleNamespace(**config.get("text_config", config)), vision=config.get("vision_config"),
                               **np.load(file.parent / "io.npz"))
        try:
            gap = max(np.abs(np.asarray(found) - getattr(port, name)).max() / np.abs(getattr(port, name)).max()
                      for name, found in outputs(port).items())
            assert gap < tolerance, gap
        except Exception:
            print("REFUSED", made["case"], traceback.format_exc(limit=-4), flush=True)
            continue
        record = recorded()
        record[made["case"]] = {"digest": made["digest"], "by": by, "gap": f"{gap:.0e}"}
        RECORD.write_text("{\n" + ",\n".join(f' "{key}": {json.dumps(record[key])}' for key in sorted(record)) + "\n}\n")
        print("ACCEPTED", made["case"], f"{gap:.0e}", flush=True)

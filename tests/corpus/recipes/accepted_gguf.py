"""llama.cpp runs each port. Needs its llama-debug on PATH, which saves only the last position's logits."""
import string
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from accepted_common import judge


def outputs(port):
    prompt = "".join(string.ascii_letters[n] for n in port.ids[0])
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run(["llama-debug", "-m", port.path, "-p", prompt, "-c", "64", "-t", "1", "-fa", "off", "-ctk", "f32", "-ctv", "f32",
                        "--save-logits", "--logits-output-dir", scratch], check=True, capture_output=True)
        port.logits = port.logits[0, -1]
        return {"logits": np.fromfile(Path(scratch, "llamacpp-ported.bin"), np.float32)}


judge(["gguf"], "llama.cpp b9222", outputs)

"""apax's own calculator and trainer, on water molecules. It needs an overlay, so the tests start it as a program.

Usage: python run_apax.py predict|train MODEL_DIR [predict|train MODEL_DIR ...]

`predict` gives the energy and the forces of one molecule. `train` goes on up to epoch 3, and gives the epochs that it
ran and a digest of the last weights. Each result goes to MODEL_DIR/ACTION.json.
"""

import csv
import hashlib
import json
import sys
from pathlib import Path

import ase.io
import jax
import numpy as np
import yaml
from apax.md import ASECalculator
from apax.train.checkpoints import load_params
from apax.train.run import run
from ase.build import molecule
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator


def water(seed):
    atoms = molecule("H2O")
    atoms.rattle(0.05, seed=seed)
    return atoms


def predict(model):
    atoms = water(seed=9)
    atoms.calc = ASECalculator(model)
    return {"energy": float(atoms.get_potential_energy()), "forces": atoms.get_forces().tolist()}


def train(model):
    frames = [water(seed) for seed in range(6)]
    for atoms in frames:
        atoms.calc = EMT()
        atoms.calc = SinglePointCalculator(atoms, energy=atoms.get_potential_energy(), forces=atoms.get_forces())
    ase.io.write(model / "water.traj", frames)
    config = yaml.safe_load((model / "config.yaml").read_text())
    config["data"]["data_path"] = str(model / "water.traj")
    (model / "log.csv").unlink(missing_ok=True)
    run(config | {"n_epochs": 3, "ckpt_interval": 1})
    with (model / "log.csv").open() as log:
        epochs = [int(row["epoch"]) for row in csv.DictReader(log)]
    weights = jax.tree.leaves(load_params(model / "latest", best=False))
    return {"epochs": epochs, "weights": hashlib.sha256(b"".join(np.asarray(w).tobytes() for w in weights)).hexdigest()}


if __name__ == "__main__":
    for action, model in zip(sys.argv[1::2], map(Path, sys.argv[2::2]), strict=True):
        result = {"predict": predict, "train": train}[action](model.resolve())
        (model / f"{action}.json").write_text(json.dumps(result))

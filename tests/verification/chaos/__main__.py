"""Run jobs on real workers while killing, freezing and cutting off them and Redis."""

import argparse
import asyncio
import logging
import shutil
import tempfile
import time
from pathlib import Path

from tests.verification.chaos.run import chaos


def positive(text):
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


parser = argparse.ArgumentParser(prog="python -m tests.verification.chaos", description=__doc__)
parser.add_argument("--steps", type=positive, default=100_000)
parser.add_argument("--faults", type=positive, default=300)
parser.add_argument("--partitions", type=positive, default=4)
parser.add_argument("--seed", type=int, default=0, help="orders the faults; timing still varies")
parser.add_argument("--history", choices=("sqlite", "postgresql"), help="move what is quiet there")
options = parser.parse_args()

logging.getLogger("perdure").setLevel(logging.ERROR)
folder, began = Path(tempfile.mkdtemp(prefix="perdure-chaos-")), time.monotonic()
print(f"The ledger and the workers' log are in {folder}, and stay if the run fails.", flush=True)
for name, figure in asyncio.run(chaos(folder, **vars(options))).items():
    print(f"{figure:9,}  {name}")
print(f"Nothing lost, repeated or doubled, in {time.monotonic() - began:.0f} s.")
shutil.rmtree(folder)

import argparse
import logging
import os
import platform
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import torch

from benchmarks import limits, ranks, scanning, steps
from benchmarks.tools import TOOLS
from benchmarks.workloads import WORKLOADS

PARTS = {"limits": limits.main, "scan": scanning.main, "ranks": ranks.main}
ROOT = Path(__file__).parent.parent


def main() -> None:
    everything = [*WORKLOADS, *PARTS]
    parser = argparse.ArgumentParser("python -m benchmarks")
    parser.add_argument("--only", nargs="+", choices=everything, default=everything)
    parser.add_argument("--tools", nargs="+", choices=list(TOOLS), default=list(TOOLS))
    parser.add_argument("--rounds", type=int, default=30, help="for Guard and its yardsticks; others get a fifth")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    is_rank = "RANK" in os.environ
    if not is_rank:
        hardware = torch.cuda.get_device_name() if args.device == "cuda" else f"{platform.machine()} CPU, one thread"
        print(f"{hardware}; torch {torch.__version__}, Python {platform.python_version()}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for name in args.only:
            if name in PARTS:
                PARTS[name](args.device)
            elif name != "ddp" or is_rank:
                steps.compare(name, args.tools, args.rounds, args.device)
            elif args.device == "cpu" or torch.cuda.device_count() > 1:
                launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
                subprocess.run([*launch, "-m", "benchmarks", *sys.argv[1:], "--only", "ddp"], cwd=ROOT, check=True)
        os.chdir(ROOT)


if __name__ == "__main__":
    main()

"""Runs the speed benchmarks, or those named, each in a process of its own: python -m benchmarks [NAME ...]"""

import argparse
import subprocess
import sys
from pathlib import Path

KERNELS = sorted(path.stem for path in (Path(__file__).parent / "kernels").glob("*.py") if path.stem != "timing")
SYSTEM = ("handoff", "serving", "decode_step", "engines")
MODULES = {name: f"kernels.{name}" for name in KERNELS} | {name: name for name in SYSTEM}

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(MODULES))
names = parser.parse_args().names or list(MODULES)
if unknown := [name for name in names if name not in MODULES]:
    parser.error(f"no benchmark is called {unknown[0]}; there are {', '.join(MODULES)}")
failed = []
for name in names:
    print(f"\n## {name}", flush=True)
    if subprocess.run([sys.executable, "-m", f"benchmarks.{MODULES[name]}"]).returncode:
        failed.append(name)
sys.exit(f"failed: {', '.join(failed)}" if failed else 0)

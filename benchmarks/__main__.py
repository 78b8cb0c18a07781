"""Runs the speed benchmarks, or those named, each in a process of its own: python -m benchmarks [NAME ...]"""

import argparse
import subprocess
import sys
from pathlib import Path

KERNELS = sorted(path.stem for path in (Path(__file__).parent / "kernels").glob("*.py") if path.stem != "timing")
COMMANDS = {name: [f"benchmarks.kernels.{name}"] for name in KERNELS}
COMMANDS |= {
    name: [f"benchmarks.{name}"]
    for name in ("handoff", "serving", "tiers", "decode_step", "one_rank", "engines", "formats", "masks")
}
COMMANDS |= {f"floor_{name}": ["benchmarks.memory_floor", name] for name in ("gpt-oss-20b", "glm-5", "glm-5-next")}
COMMANDS["memory_with_drafts"] = ["benchmarks.decode_step", "--drafts"]
COMMANDS["engines_on_cpu"] = ["benchmarks.engines", "--cpu"]

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(COMMANDS))
names = parser.parse_args().names or list(COMMANDS)
if unknown := [name for name in names if name not in COMMANDS]:
    parser.error(f"no benchmark is called {unknown[0]}; there are {', '.join(COMMANDS)}")
failed = []
for name in names:
    print(f"\n## {name}", flush=True)
    if subprocess.run([sys.executable, "-m", *COMMANDS[name]]).returncode:
        failed.append(name)
sys.exit(f"failed: {', '.join(failed)}" if failed else 0)

"""Generates the stubs in baton/proto/. With --check, writes nothing and fails if they are stale."""

import argparse
import sys
import tempfile
from pathlib import Path

from grpc_tools import protoc

SOURCES = Path(__file__).resolve().parent / "baton" / "v1"
STUBS = SOURCES.parents[2] / "baton" / "proto"


def read_stubs(folder: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in folder.glob("*_pb2*")}


def compile_stubs() -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as output:
        # protoc derives Python imports from a file's path, so the sources are mapped to the stubs' package.
        arguments = [f"--proto_path=baton/proto={SOURCES}"]
        arguments += [f"--{kind}_out={output}" for kind in ("python", "pyi", "grpc_python")]
        if protoc.main(["protoc", *arguments, *map(str, sorted(SOURCES.glob("*.proto")))]):
            sys.exit("protoc failed")
        return read_stubs(Path(output, "baton", "proto"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    check = parser.parse_args().check
    fresh, present = compile_stubs(), read_stubs(STUBS)
    stale = sorted(name for name in fresh | present if fresh.get(name) != present.get(name))
    if check and stale:
        sys.exit(f"stale in {STUBS}: {', '.join(stale)}. Run python proto/generate.py")
    for name in stale:
        if name in fresh:
            (STUBS / name).write_bytes(fresh[name])
        else:
            (STUBS / name).unlink()


if __name__ == "__main__":
    main()

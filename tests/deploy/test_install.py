"""Baton, installed by pip away from this checkout, without the constraints file or the development packages."""

import json
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from baton.kernels.hardware import GLUON_RELEASE
from tests.deploy.hosts import ROOT, Hosts
from tests.support.needs import need, need_program
from tests.support.served import MODEST, Served, token_ids, wait_until

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
DECLARED = [
    *PROJECT["dependencies"],
    *(line for x in ("ray", "tracing") for line in PROJECT["optional-dependencies"][x]),
]
RANGES = {each.name: each.specifier for each in map(Requirement, DECLARED)}
OFFLINE = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"]
HUGE = ("torch", "functorch", "triton", "nixl", "nvidia", "cuda")  # gigabytes, so they are not downloaded again


def run(*command, **options):
    finished = subprocess.run(command, capture_output=True, text=True, **options)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


def pip(*arguments, **options):
    return run(sys.executable, "-m", "pip", *arguments, **options)


def files(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def source(tmp_path, monkeypatch):
    """A copy of what the image is built from."""
    monkeypatch.delenv("PYTHONPATH", raising=False)
    folder = tmp_path / "source"
    folder.mkdir()
    for name in (line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")):
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(ROOT / name, folder)
    return folder


def as_wheel(source):
    pip("wheel", *OFFLINE, "--wheel-dir", source.parent / "dist", source)
    (wheel,) = (source.parent / "dist").iterdir()
    return wheel


def as_git_url(source):
    need_program("git")
    shutil.copy(ROOT / ".gitignore", source)
    for arguments in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit --message=test"):
        run("git", *arguments.split(), cwd=source)
    return f"git+{source.as_uri()}"


def test_pip_can_choose_only_the_triton_that_the_hopper_kernels_need():
    releases = ["3.5.1", "3.6.0", "3.7.0", "3.9.0"]
    assert list(RANGES["triton"].filter(releases)) == [each for each in releases if each.startswith(GLUON_RELEASE)]
    assert "2.11.0" in RANGES["torch"]  # the release whose CUDA build asks for that Triton


def test_a_wheel_holds_every_file(source, tmp_path):
    pip("install", *OFFLINE, "--no-compile", "--target", tmp_path / "target", as_wheel(source))
    assert files(tmp_path / "target" / "baton") == files(source / "baton")


def new_environment(home):
    """It is empty but for the huge packages, which pip takes as installed and never removes, as they lie outside it."""
    venv.create(home)
    borrowed = home.parent / "borrowed"
    borrowed.mkdir()
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if path.name.startswith(HUGE):
            (borrowed / path.name).symlink_to(path)
    Path(sysconfig.get_path("purelib", vars={"base": home}), "borrowed.pth").write_text(str(borrowed))


def oldest_versions():
    """Of all but torch, whose oldest release is the one that GPU machines test."""
    floors = {name: next(each.version for each in bounds if each.operator == ">=") for name, bounds in RANGES.items()}
    return [f"{name}=={version}" for name, version in floors.items() if name != "torch"]


@pytest.mark.parametrize("versions", ["newest", pytest.param("oldest", marks=pytest.mark.thorough)])
def test_installed_alone_it_serves_by_the_remote_route(versions, source, namespaces, tiny, tmp_path):
    probe = [sys.executable, "-m", "pip", "index", "versions", "msgspec", "--retries=0", "--timeout=20"]
    need(subprocess.run(probe, capture_output=True).returncode == 0, "a package index")
    home = tmp_path / "venv"
    new_environment(home)
    pins = oldest_versions() if versions == "oldest" else []
    pip("--python", home / "bin/python", "install", "--no-compile", as_git_url(source), *pins, cwd=tmp_path)
    shutil.rmtree(source)
    found = run(home / "bin/python", "-c", "import baton; print(baton.__file__)", cwd=tmp_path)
    assert Path(found.strip()).is_relative_to(home)

    settings = [f"--set={each}" for each in (*MODEST, "model.device=cpu", "policy.type=always_remote")]
    log, served = tmp_path / "serve.log", Served("http://127.0.0.1:8000", None)
    with Hosts("machine") as hosts, hosts.inside("machine"):
        server = hosts.start("machine", home / "bin/baton", "serve", tiny.folder, *settings, log=log, cwd=tmp_path)
        wait_until(lambda: "Serving" in log.read_text() or server.poll() is not None)
        assert server.poll() is None, log.read_text()
        by_ids = served.complete(tiny.prompts[1], max_tokens=tiny.reply_tokens)
        form = {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"const": {"ship": 1}}}}
        by_text = served.complete("Ship in the road", max_tokens=200, ignore_eos=False, response_format=form)
        status = hosts.run("machine", home / "bin/baton", "status", cwd=tmp_path)
    assert "--log-level" in run(home / "bin/baton", "serve", "--help", cwd=tmp_path)
    assert token_ids(by_ids) == tiny.replies[1]
    assert json.loads(by_text["choices"][0]["text"]) == {"ship": 1}
    assert by_ids["baton"]["route"] == by_text["baton"]["route"] == "remote"
    assert "Latest requests" in status
    shutil.rmtree(home)  # pytest keeps its folders, and this one is large

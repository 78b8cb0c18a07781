"""Baton, installed away from this checkout. Its dependencies are borrowed from the environment that runs the tests."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.deploy.hosts import ROOT, Hosts
from tests.support.needs import need_program
from tests.support.served import MODEST, Served, token_ids, wait_until

OFFLINE = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"]


def run(*command, **options):
    finished = subprocess.run(command, capture_output=True, text=True, **options)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


def copy_of_what_the_image_is_built_from(folder):
    admitted = [line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")]
    folder.mkdir()
    for name in admitted:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(ROOT / name, folder)
    return folder


def as_wheel(source):
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE, "--wheel-dir", source.parent / "dist", source)
    (wheel,) = (source.parent / "dist").iterdir()
    return wheel


def as_git_url(source):
    need_program("git")
    shutil.copy(ROOT / ".gitignore", source)
    for arguments in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit --message=test"):
        run("git", *arguments.split(), cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [as_wheel, as_git_url])
def test_baton_serve_answers(package, namespaces, tiny, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    source, home = copy_of_what_the_image_is_built_from(tmp_path / "source"), tmp_path / "venv"
    venv.create(home)
    installed = Path(sysconfig.get_path("purelib", vars={"base": home}))
    # Python does not follow the .pth files of a folder named in one, so the editable install stays out of sight.
    (installed / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    run(
        home / "bin/python",
        "-m",
        "pip",
        "install",
        *OFFLINE,
        "--no-compile",
        "--ignore-installed",
        package(source),
        cwd=tmp_path,
    )

    def files(folder):
        return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}

    assert files(installed / "baton") == files(source / "baton")
    shutil.rmtree(source)
    found = run(home / "bin/python", "-c", "import baton; print(baton.__file__)", cwd=tmp_path)
    assert Path(found.strip()).is_relative_to(installed)

    settings = [f"--set={each}" for each in (*MODEST, "model.device=cpu", "policy.type=always_remote")]
    log = tmp_path / "serve.log"
    with Hosts("machine") as hosts, hosts.inside("machine"):
        server = hosts.start("machine", home / "bin/baton", "serve", tiny.folder, *settings, log=log, cwd=tmp_path)
        wait_until(lambda: "Serving" in log.read_text() or server.poll() is not None)
        assert server.poll() is None, log.read_text()
        completion = Served("http://127.0.0.1:8000", None).complete(tiny.prompts[1], max_tokens=tiny.reply_tokens)
    assert token_ids(completion) == tiny.replies[1]
    assert completion["baton"]["route"] == "remote"

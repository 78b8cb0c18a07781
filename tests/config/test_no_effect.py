"""A setting takes effect, or the user is told why not."""

import logging
from importlib import metadata

import pytest
from typer.testing import CliRunner

from baton.cli.commands import app
from baton.config.load import load_with_policy_file
from baton.router.policy_file import PolicyFile


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a command up to where it would start serving. Returns its settings and its warnings."""
    started = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("UCX_NET_DEVICES", raising=False)
    monkeypatch.setattr(logging.getLogger("baton"), "handlers", [])
    monkeypatch.setattr("baton.cli.serve.serve", started.append)
    monkeypatch.setattr("baton.router.program.run_router", lambda config, **_: started.append(config))
    monkeypatch.setattr("baton.worker.program.run_worker", lambda *arguments: started.append(arguments[-2]))

    def run(command, file=""):
        (tmp_path / "baton.yaml").write_text(file)
        result = CliRunner().invoke(app, [*command.split(), "--config=baton.yaml"], catch_exceptions=False)
        return started.pop(), [line.partition("WARNING ")[2] for line in result.stderr.splitlines()]

    return run


@pytest.mark.parametrize(
    ("command", "file", "warning"),
    [
        ("serve", "ray: {routers: 2, name: a}", "ray.name, ray.routers have no effect: only `baton up`"),
        ("serve --prefill=0", "prefill: {tp: 2}", "prefill.tp has no effect: prefill.workers is 0"),
        ("serve --prefill=0", "policy: {type: threshold}", "policy.type has no effect: prefill.workers is 0"),
        ("serve", "decode: {attention_dp: true}", "decode.attention_dp has no effect: decode.tp is 1"),
        ("serve", "decode: {first_node: a}", "decode.first_node has no effect: decode.nodes is 1"),
        ("serve --set=model.device=cpu", "decode: {gpu: 1}", "decode.gpu has no effect: model.device is cpu"),
        ("serve", "policy: {plugin: 'a:B'}", "policy.plugin has no effect: policy.type is adaptive"),
        ("router", "policy: {type: threshold, gap_ms: 9}", "policy.gap_ms has no effect: policy.type is threshold"),
        ("serve --set=policy.pull=always", "transfer: {staging_parcels: 1}", "policy.pull has no effect: pulling"),
        ("decode", "decode: {workers: 3}", "decode.workers has no effect: `baton decode` runs one worker"),
        ("decode --port=9000", "", "router.port has no effect: `baton decode` ignores it"),
        ("prefill --set=decode.max_running=2", "", "decode.max_running has no effect: `baton prefill` ignores it"),
        ("router --decode=2", "", "decode.workers has no effect: `baton router` ignores it"),
    ],
)
def test_a_setting_without_effect_draws_one_warning(run, command, file, warning):
    (printed,) = run(command, file)[1]
    assert printed.startswith(warning)


@pytest.mark.parametrize("command", ["serve", "router", "prefill", "decode"])
def test_a_file_that_all_components_share_draws_none(run, command):
    file = "router: {port: 9000}\npolicy: {gap_ms: 9}\ndecode: {tp: 2, attention_dp: true}\nprefill: {threads: 2}"
    assert run(f"{command} a/model --set=router.worker_port=9001", file)[1] == []


def test_ucx_devices_in_the_environment_are_overruled_aloud(run, monkeypatch):
    monkeypatch.setenv("UCX_NET_DEVICES", "mlx5_0:1")
    assert run("decode")[1] == ["the variable UCX_NET_DEVICES has no effect: transfer.interfaces names the devices"]


def test_a_policy_file_named_in_the_settings_is_the_one_followed(run, tmp_path):
    (tmp_path / "policy.yaml").write_text("policy: {type: always_local}\ndecode: {max_running: 2}")
    config, warnings = run("router", "policy: {file: policy.yaml}")
    assert (config.policy.file, config.policy.type, config.decode.max_running) == ("policy.yaml", "always_local", None)
    assert warnings == [
        "decode.max_running has no effect: only the policy section of policy.file, policy.yaml, is read"
    ]


def test_edits_outside_the_policy_of_a_followed_file_are_reported(tmp_path, caplog):
    path = tmp_path / "baton.yaml"
    path.write_text("decode: {max_running: 8}")
    followed = PolicyFile(load_with_policy_file(path, ["decode.max_running=4"]).policy)

    def edit(text):
        caplog.clear()
        path.write_text(text)
        assert not followed.refresh()
        return followed.refresh(), [each.message for each in caplog.records if each.levelname == "WARNING"]

    changed, (warning,) = edit("decode: {max_running: 16}\nrouter: {port: 1}\npolicy: {gap_ms: 9, file: other}")
    assert changed and (followed.policy.gap_ms, followed.policy.file) == (9, str(path))
    assert "the edit to router.port, policy.file, decode.max_running needs a restart" in warning
    assert edit("decode: {max_running: 8}\npolicy: {gap_ms: 9}") == (False, [])
    assert edit("decode: {max_running: 8}\npolicy: {gap_ms: 9, type: always_local}") == (
        True,
        ["policy.gap_ms has no effect: policy.type is always_local"],
    )


def test_the_log_level_is_a_setting_in_any_case(run):
    config, warnings = run("serve --log-level=ERROR", "log: {level: debug}\nray: {routers: 2}")
    assert (config.log.level, logging.getLogger("baton").level, warnings) == ("error", logging.ERROR, [])


def test_the_version():
    assert CliRunner().invoke(app, ["--version"]).stdout == f"baton {metadata.version('baton-serve')}\n"

import json

import pytest

from baton.config.load import as_overrides, load_config
from baton.config.schema import Config, ModelConfig, PolicyConfig, WorkerConfig
from baton.errors import ConfigError

CLEAN = """\
model:
  name: models/café
  block_tokens: 16
policy:
  type: threshold
  max_local_prefill_tokens: 1000
  remote_without_match: true
prefill:
  memory_fraction: 0.5
decode:
  memory_fraction: 0.5
  overlap: false
"""
EXPECTED = Config(
    model=ModelConfig(name="models/café", block_tokens=16),
    policy=PolicyConfig(type="threshold", max_local_prefill_tokens=1000, remote_without_match=True),
    prefill=WorkerConfig(memory_fraction=0.5),
    decode=WorkerConfig(memory_fraction=0.5, overlap=False),
)
AS_JSON = {
    "$schema": "config.schema.json",
    "model": {"name": "models/café", "block_tokens": 16},
    "policy": {"type": "threshold", "max_local_prefill_tokens": 1000, "remote_without_match": True},
    "prefill": {"memory_fraction": 0.5},
    "decode": {"memory_fraction": 0.5, "overlap": False},
}
HEAD = CLEAN.partition("prefill:\n")[0]
SAVED = {
    "clean": CLEAN,
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "tabs": CLEAN.replace("  ", "\t").replace(": ", ":\t"),
    "no-break spaces": CLEAN.replace(" ", "\xa0"),
    "latin-1 comment": "# für später\n".encode("latin-1") + CLEAN.encode(),
    "markers": f"---\n{CLEAN}---\n",
    "json": json.dumps(AS_JSON, separators=(",", ":")),
    "json with tabs": json.dumps(AS_JSON, indent="\t").encode("utf-16"),
    "capitals": CLEAN.replace("true", "True").replace("false", "FALSE").replace("threshold", "Threshold"),
    "yes and off": CLEAN.replace("true", "yes").replace("false", "'off'"),
    "quotes": "\n".join(line.replace(": ", ': "') + '"' * (": " in line) for line in CLEAN.splitlines()),
    "empty sections": f"{CLEAN}router:\nspeculation: {{}}\ntransfer:\n  parcel_kib:\n",
    "None": f"{CLEAN}  threads: None\n",
    "anchor": f"{HEAD}prefill: &both\n  memory_fraction: .5\ndecode:\n  <<: *both\n  overlap: false\n",
    "anchor holder": f"x-a: &a {{memory_fraction: 5e-1, overlap: no}}\nx-b: &b {{<<: *a, overlap: yes}}\n{HEAD}"
    "prefill: *b\ndecode: {<<: [*a, *b]}\n",
    **{number: CLEAN.replace("1000", number) for number in ("1_000", "'1_000'", "1e3", "1000.0", "01000", "+1000")},
}


@pytest.fixture
def load(tmp_path):
    def load(content, *overrides):
        (tmp_path / "baton.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(tmp_path / "baton.yaml", overrides)

    return load


@pytest.mark.parametrize("form", SAVED)
def test_files_as_people_save_them(load, form):
    assert load(SAVED[form]) == EXPECTED


def test_an_empty_file_has_the_defaults(load):
    assert load("") == load("# nothing yet\n") == Config()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("policy:\n\n  max_local_prefil_tokens: 1", "line 3: unknown key .*mean policy.max_local_prefill_tokens"),
        ("model:\npolcy:\n  type: threshold", "line 2: unknown key polcy; did you mean policy"),
        ("model:\n  port: 1", "line 2: unknown key model.port; did you mean router.port"),
        ("port: 1", "line 1: unknown key port; did you mean router.port"),
        ("router.port: 1", "line 1: in a file, write router.port as `port:` indented under `router:`"),
        ("router:\n  port: 1\n  port: 2", "line 3: port appears twice"),
        ("router:\n  port: 70000", "line 2: router.port cannot be '70000': .* at most 65535"),
        ("router:\n  port: 1:30", "router.port cannot be '1:30'"),
        ("router:\n  port: 1.5", "expected a whole number"),
        ("router:\n  port: true", "expected a whole number"),
        ("router:\n  drain_s: inf", "expected a number"),
        ("router:\n  port: [1]", "router.port must be a single value"),
        ("decode:\n  overlap: 2", "expected true or false"),
        ("policy:\n  type: remote", "expected one of .*always_remote"),
        ("policy: threshold", "line 1: policy must hold `key: value` lines"),
        ("router:\n  port: 1\n host: a", "line 3: not valid YAML"),
        ("router:\n\tport: 1\n  host: a", "line 3: .* with spaces or with tabs, not both"),
        ("router:\n---\nmodel:", "line 3: a second document"),
        ("model:\n  name: café".encode("latin-1"), "line 2: model.name has a character that is not UTF-8"),
        (b"\x7fELF\x01\x02", "is not text"),
        ("router: &a\n  <<: *a", "an anchor that contains itself"),
        pytest.param("[" * 1000, "nested too deeply", id="deep"),
        pytest.param("#" * (2**20 + 1), "over 1 MiB", id="large"),
    ],
)
def test_a_mistake_is_named(load, content, message):
    with pytest.raises(ConfigError, match=message):
        load(content)


def test_aliases_of_aliases_are_not_expanded(load):
    levels = [f"x-{n}: &a{n} {{<<: [{', '.join([f'*a{n - 1}'] * 9)}]}}" for n in range(1, 30)]
    assert load("\n".join(["x-0: &a0 {port: 7}", *levels, "router: *a29"])).router.port == 7


def test_overrides_win_in_order(load):
    config = load(CLEAN, "router.port=1", "router.port=2", "model.block_tokens=", "model.name=a #1: b")
    assert (config.router.port, config.model.block_tokens, config.model.name) == (2, None, "a #1: b")
    with pytest.raises(ConfigError, match=r"--set: unknown key router\.prot; did you mean router\.port"):
        load(CLEAN, "router.prot=1")


@pytest.mark.parametrize("name", ["null", "007", "true", 'a "b"\t#c\\', " é "])
def test_a_config_survives_being_passed_as_overrides(name):
    config = Config(model=ModelConfig(name=name), decode=WorkerConfig(memory_fraction=1e-05, gpu=0, overlap=False))
    assert load_config(overrides=as_overrides(config)) == config

"""The real Claude Code and Codex against `baton serve`, in a network namespace that has only loopback.

docs/agents.md says how to install the two programs and run these tests.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.chat.folders import CASES
from tests.support.needs import need, need_program
from tests.support.network import can_make_networks
from tests.support.scripted_checkpoint import write_scripted
from tests.support.served import MODEST, wait_until

URL, KEY, MODEL = "http://127.0.0.1:8000", "made-up", "scripted"
NOTE, ANSWER = "The tide turns at noon", "I have read the note."
# A prompt ends with a cue, which is white space so that the format reads it as usual. The model is cued to answer only
# once the note's text has come back as a tool's result.
CALL_CUE, ANSWER_CUE = "\N{EN SPACE}", "\N{EM SPACE}"
CUES = f"""
{{%- set seen = namespace(note=false) %}}
{{%- for message in messages %}}
  {{%- if message.role == 'assistant' %}}{{% set seen.note = false %}}{{% endif %}}
  {{%- if message.role == 'tool' and '{NOTE}' in message.content %}}{{% set seen.note = true %}}{{% endif %}}
{{%- endfor %}}
{{%- if add_generation_prompt %}}{{{{ '{ANSWER_CUE}' if seen.note else '{CALL_CUE}' }}}}{{% endif %}}"""

pytestmark = [pytest.mark.thorough, pytest.mark.parametrize("chat_format", ["json-calls", "xml-calls"])]


def write_model(folder, chat_format, tool, parameter):
    """A model that thinks and has `tool` print the note, and then thinks and answers."""
    if chat_format == "json-calls":
        think, call = "<think>\n", [f'{{"name": "{tool}", ', f'"arguments": {{"{parameter}": "cat note.txt"}}}}\n']
    else:
        think, call = "", [f"<function={tool}>\n<parameter={parameter}>\ncat", " note.txt\n</parameter>\n</function>\n"]
    replies = {
        CALL_CUE: [f"{think}I should look.\n</think>\n\n", "<tool_call>", f"\n{call[0]}", call[1], "</tool_call>"],
        ANSWER_CUE: [f"{think}That will do.\n</think>\n\n", ANSWER],
    }
    return write_scripted(folder, (CASES / f"formats/{chat_format}.jinja").read_text() + CUES, replies)


@contextmanager
def isolated_baton(folder, *script):
    """Yields a function that runs a program beside the server, and one that gives the server's log."""
    need(can_make_networks() and shutil.which("nsenter"), "network namespaces")
    model = write_model(folder / MODEL, *script)
    home, project, log = folder / "home", folder / "project", folder / "serve.log"
    home.mkdir()
    project.mkdir()
    (project / "note.txt").write_text(f"{NOTE}\n")
    in_namespace = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    command = [*in_namespace, sys.executable, "-m", "baton", "serve", model, *(f"--set={each}" for each in MODEST)]
    with log.open("w") as output:
        server = subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | {"BATON_API_KEYS": KEY})

    def run(*command, **variables):
        result = subprocess.run(
            ["nsenter", f"--net=/proc/{server.pid}/ns/net", *command],
            env={"HOME": str(home), "PATH": os.environ["PATH"], **variables},
            cwd=project,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=240,
        )
        assert result.returncode == 0, result.stdout + result.stderr + log.read_text()
        return result.stdout

    try:
        wait_until(lambda: "Serving" in log.read_text() or server.poll() is not None, timeout_s=300)
        assert server.poll() is None, log.read_text()
        assert [link["ifname"] for link in json.loads(run("ip", "-json", "link", "show", "up"))] == ["lo"]
        yield run, log.read_text
    finally:
        server.terminate()
        server.wait()


def check_turns(log, path):
    """There were two questions, each with a call and an answer. Every turn but the first came from the cache."""
    pattern = rf'"POST {path}" (\d+) .* prompt_tokens=(\d+) cached_tokens=(\d+) .* route=(\w+)'
    wait_until(lambda: len(re.findall(pattern, log())) >= 4, timeout_s=20)
    turns = [(status, int(prompt), int(cached), route) for status, prompt, cached, route in re.findall(pattern, log())]
    print(
        *(f"{cached} of {prompt} prompt tokens cached, route {route}" for _, prompt, cached, route in turns), sep="\n"
    )
    assert [status for status, *_ in turns] == ["200"] * log().count(f'"POST {path}"') == ["200"] * 4
    assert [(cached > 0.9 * prompt, route) for _, prompt, cached, route in turns[1:]] == [(True, "local")] * 3
    assert "unknown field" not in log()


def test_claude_code(tmp_path, chat_format):
    need_program("claude")
    variables = {
        "ANTHROPIC_BASE_URL": URL,
        "ANTHROPIC_API_KEY": KEY,
        "ANTHROPIC_MODEL": MODEL,
        "ANTHROPIC_DEFAULT_HAIKU_MODEL": MODEL,
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }
    with isolated_baton(tmp_path, chat_format, "Bash", "command") as (run, log):
        claude = ["claude", "--allowedTools=Bash(cat note.txt)", "--max-turns=3", "-p"]
        assert run(*claude, "Read the note.", **variables).strip() == ANSWER
        assert run(*claude, "--continue", "Read it again.", **variables).strip() == ANSWER
        check_turns(log, "/v1/messages")


def test_codex(tmp_path, chat_format):
    need_program("codex")
    with isolated_baton(tmp_path, chat_format, "exec_command", "cmd") as (run, log):
        (tmp_path / "home/.codex").mkdir()
        (tmp_path / "home/.codex/config.toml").write_text(
            f'model = "{MODEL}"\nmodel_provider = "baton"\nmodel_context_window = 32768\n[model_providers.baton]\n'
            f'name = "Baton"\nbase_url = "{URL}/v1"\nwire_api = "responses"\nenv_key = "BATON_API_KEY"\n'
        )
        codex = ["codex", "exec", "--skip-git-repo-check"]
        assert run(*codex, "Read the note.", BATON_API_KEY=KEY).strip() == ANSWER
        assert run(*codex, "resume", "--last", "Read it again.", BATON_API_KEY=KEY).strip() == ANSWER
        check_turns(log, "/v1/responses")

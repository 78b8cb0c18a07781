import json
from decimal import Decimal

import pytest
from aiohttp import web

from baton.bench.gsm8k import final_number, read_problems
from benchmarks.gsm8k import main


@pytest.fixture
def files(tmp_path):
    for name, numbers in {"test": range(4), "train": range(100, 140)}.items():
        lines = [json.dumps({"question": f"{n} thousand?", "answer": f"Add 3 zeros.\n#### {n},000"}) for n in numbers]
        (tmp_path / f"{name}.jsonl").write_text("\n".join(lines))
    return [f"{tmp_path}/test.jsonl", f"--examples={tmp_path}/train.jsonl"]


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("2 + 3 = 5\n#### 1,250\nNext: 7 #### 9", "1250"),
        ("It costs $18.00.", "18"),
        ("So it falls to -$4", "-4"),
        ("That leaves 10-3", "3"),
        ("#### .5", "0.5"),
        ("No idea.", None),
    ],
)
def test_the_final_number(text, number):
    assert final_number(text) == (number and Decimal(number))


def test_every_published_answer_is_read(reference_data):
    problems = read_problems(reference_data / "gsm8k" / "test.jsonl")
    assert len(problems) == 1319
    assert all(final_number(it.answer) == int(it.answer.split("####")[1].replace(",", "")) for it in problems)


def test_scoring_with_the_defaults(server, files, tmp_path, capsys):
    async def reply(request, body):
        index = int(body["messages"][-1]["content"].split()[0])
        if index == 3:
            return web.json_response({"error": {"message": "too long"}}, status=400)
        choice = {"message": {"content": ["#### 0", "It is 1000.", "#### 2"][index]}, "finish_reason": "stop"}
        return web.json_response({"choices": [choice], "baton": {"route": "local", "acceptance_length": 2 + index}})

    server.reply = reply
    with pytest.raises(SystemExit, match="1 of 4 problems got no answer"):
        main([*files, f"--url={server.url}", f"--save={tmp_path}/answers.jsonl"])
    printed = capsys.readouterr().out
    for line in ("accuracy: 50.00% (2 of 4, 32-shot)", "####: 25.00%", "length: 3.000", "1 failed, and count as wrong"):
        assert line in printed
    saved = map(json.loads, (tmp_path / "answers.jsonl").read_text().splitlines())
    assert {each["index"]: each["correct"] for each in saved} == {0: True, 1: True, 2: False, 3: False}
    body = server.bodies[0]
    assert (body["temperature"], body["max_tokens"], body["reasoning_effort"]) == (0, 1024, "none")
    assert [message["role"] for message in body["messages"]] == ["user", "assistant"] * 32 + ["user"]


def test_refusals(server, files, tmp_path):
    for options, message in [
        (["--shots=41"], "has 40 problems, too few for 41 shots"),
        (["--shots=1", f"--examples={files[0]}"], "holds the answers to problems that are to be scored"),
        ([f"--save={files[0]}"], "cannot create .* File exists"),
    ]:
        with pytest.raises(SystemExit, match=message):
            main([*files, f"--url={server.url}", *options])
    assert not server.bodies

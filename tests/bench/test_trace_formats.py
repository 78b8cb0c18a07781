"""Azure's, BurstGPT's, Bailian's and ShareGPT's files. test_workloads.py has Mooncake's."""

import json
from pathlib import Path

import pytest

from baton.bench.prompts import Prompts
from baton.bench.traces import read_trace
from baton.errors import BatonError

FILES = Path(__file__).parents[1] / "data" / "cases" / "files"
AZURE, BURSTGPT = ((FILES / name).read_text() for name in ("azure.csv", "burstgpt.csv"))
AZURE_REQUESTS = [(0, 120, 7), (0.65, 64, 12), (1.755, 700, 2)]


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        (tmp_path / "trace").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_trace(tmp_path / "trace", **options)

    return read


def shapes(workload):
    return [(round(it.arrival_s, 6), it.prompt_tokens, it.output_tokens) for it in workload.requests]


def mooncake(*timestamps):
    rows = ({"timestamp": at, "input_length": 9, "output_length": 1, "hash_ids": [0]} for at in timestamps)
    return "\n".join(map(json.dumps, rows))


def sharegpt(*conversations):
    turns = ([{"from": who, "value": text} for who, text in each] for each in conversations)
    return json.dumps([{"conversations": each} for each in turns])


SAVED = {
    "bom and crlf": "\ufeff" + AZURE.replace("\n", "\r\n"),
    "utf-16 with tabs": AZURE.replace(",", "\t").encode("utf-16"),
    "semicolons": "sep=;\n" + AZURE.replace(",", ";").replace(".", ","),
    "a title and empty rows": "[Code] trace\n\n" + AZURE.replace("\n", "\n,,\n"),
    "quoted and spaced": "\n".join(", ".join(f'"{cell}"' for cell in row.split(",")) for row in AZURE.splitlines()),
    "other spellings": AZURE.replace("ContextTokens", "context_tokens").replace(",120,", ",120.0,"),
    "exponents": AZURE.replace(",120,", ",1.20E+02,"),
    "another zone": AZURE.replace(" 09:30:13.0050000", "T10:30:13.005+01:00"),
    "an index, columns reversed": "\n".join(f"7,{','.join(row.split(',')[::-1])}" for row in AZURE.splitlines()),
    "two files joined": AZURE.replace("64,12\n", f"64,12\n\ufeff{AZURE.splitlines()[0]}\n"),
}


@pytest.mark.parametrize("form", SAVED)
def test_tables_as_people_save_them(read, form):
    assert shapes(read(SAVED[form])) == AZURE_REQUESTS


def test_numbers_in_a_table(read, caplog):
    table = BURSTGPT.replace("9,GPT-4,310,11", '"8,5",GPT-4,"1,310",0').replace("25,3,28", "0,0,0")
    assert shapes(read(table)) == [(0, 90, 5), (0.5, 1310, 1)]
    assert "left out 1 of its requests" in caplog.text
    assert shapes(read(BURSTGPT, unit_s=0.001))[-1] == (0.003, 25, 3)
    assert read(BURSTGPT).ideal_hit_rate() == 0


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("2025-03-04 09:30:11.9000000", "3/4/2025 9:30", "line 3: the timestamp '3/4/2025 9:30' is neither"),
        ("2025-03-04 09:30:11.9000000", "12", "line 3: the timestamps mix"),
        ("2025-03-04 09:30:11.2500000", '"1,250"', "line 2: .*decimals or thousands"),
        (",64,", ",1.200,", "line 3: '1.200' is not a number of tokens"),
        (",64,", ",-64,", "line 3: '-64' is not"),
        (",64,", ",,", "line 3: '' is not"),
        (",64,", ",1,064,", "line 3: has 4 cells"),
        (",64,12", ",64", "line 3: has 2 cells"),
        (",64,", ',"64,', "not valid CSV"),
        ("ContextTokens", "Tokens", "not a trace: .*Azure's .*BurstGPT's"),
        (AZURE.partition("\n")[2], "", "has no request"),
    ],
)
def test_a_bad_table_is_refused_with_its_cause(read, old, new, message):
    with pytest.raises(BatonError, match=message):
        read(AZURE.replace(old, new))


def test_a_bailian_trace_needs_no_options(caplog):
    assert shapes(read_trace(FILES / "bailian.jsonl")) == [(0, 30, 4), (0.412, 12, 6), (1.75, 44, 3)]
    assert not caplog.text


@pytest.mark.parametrize("seconds", [(0, 0.412, 1.75), (1.7e9, 1.7e9 + 4.5), tuple(n // 3 for n in range(30))])
def test_timestamps_that_look_like_seconds_draw_a_warning(read, caplog, seconds):
    assert read(mooncake(*seconds), unit_s=1).requests[-1].arrival_s == seconds[-1] - seconds[0]
    read(mooncake(*seconds), unit_s=0.001)
    read(mooncake(*(each * 1000 + 0.5 for each in seconds)))
    assert not caplog.text
    read(mooncake(*seconds))
    assert "If they are seconds, pass --time-unit s" in caplog.text


def test_sharegpt_turns_repeat_the_conversation_so_far(read, caplog):
    untidy = [("gpt", "…as I said."), ("human", "Why?"), ("human", "Tell \ud83d"), ("bing", "Because."), ("user", " ")]
    tidy = [("system", "Be brief."), ("human", "Hi"), ("gpt", "Hello"), ("human", "Bye"), ("gpt", "Goodbye now")]
    workload = read(sharegpt(untidy, [("human", "Anyone?")], tidy))
    assert "left out 1 of its conversations" in caplog.text
    spell = Prompts(workload.block_tokens, salt=7).messages
    chats = [[[tuple(each.values()) for each in spell(turn)] for turn in chain] for chain in workload.chains()]
    opening = [("system", "[7] Be brief."), ("user", "Hi")]
    assert chats == [
        [[("user", "[7] Why?\n\nTell ?")]],
        [opening, [*opening, ("assistant", "Hello"), ("user", "Bye")]],
    ]
    assert [request.output_tokens for request in workload.requests] == [2, 2, 3]


def test_an_unknown_speaker_is_not_guessed(read):
    with pytest.raises(BatonError, match="line 1: a turn is from 'Alice', which is not one of system, human"):
        read(sharegpt([("Alice", "Hi"), ("gpt", "Hello")]))


def test_sharegpt_text_is_scaled_and_cut(read):
    workload = read(sharegpt([("human", "abcdefgh"), ("gpt", "Yes.")]))
    assert Prompts(32).text(workload.scaled(2).requests[0]) == "[0] abcdefghabcdefgh"
    assert Prompts(16).text(workload.clipped(1).requests[0]) == "[0] abcd"

import itertools
import json

import pytest
from tokenizers import Tokenizer

from baton.bench.prompts import Prompts
from baton.bench.synthetic import Conversations, converse
from baton.bench.traces import read_trace
from baton.bench.workload import Request
from baton.errors import BatonError
from tests.chat.folders import smollm2

LINES = [
    {"timestamp": 1000, "input_length": 1100, "output_length": 40, "hash_ids": [0, 1, 2]},
    {"timestamp": 1000, "input_length": 1024, "output_length": 1, "hash_ids": [0, -7]},
    {"timestamp": 5000, "input_length": 1537, "output_length": 8, "hash_ids": [0, 1, 2**64 - 1, 4]},
]
REQUESTS = (Request(0, 1100, 40, (0, 1, 2)), Request(0, 1024, 1, (0, -7)), Request(4, 1537, 8, (0, 1, 2**64 - 1, 4)))
CLEAN = "".join(json.dumps(line) + "\n" for line in LINES)
SAVED = {
    "clean": CLEAN,
    "bom, joined": "".join(f"\ufeff{line}\n" for line in CLEAN.splitlines()),
    "utf-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "blank lines": "\n" + CLEAN.replace("\n", " \n\n").rstrip(),
    "array": json.dumps(LINES, indent=2),
    "numbers": CLEAN.replace("1100", '"1100"').replace("1024", "1024.0").replace("5000", "5e3"),
    "unsorted, with more fields": "\n".join(json.dumps(line | {"user": "a"}) for line in [LINES[2], *LINES[:2]]),
}


@pytest.fixture
def read(tmp_path):
    def read(content=CLEAN):
        (tmp_path / "trace.jsonl").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_trace(tmp_path / "trace.jsonl")

    return read


def shared_length(*prompts):
    return len(list(itertools.takewhile(lambda tokens: len(set(tokens)) == 1, zip(*prompts, strict=False))))


def shared_lengths(workload):
    prompts = map(Prompts(workload.block_tokens).token_ids, workload.requests)
    return [shared_length(*pair) for pair in itertools.combinations(prompts, 2)]


@pytest.mark.parametrize("form", SAVED)
def test_traces_as_people_save_them(read, form):
    assert read(SAVED[form]).requests == REQUESTS


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("-7]}", "-7", "not valid JSON"),
        ("1024", "0", "input_length"),
        ("1024", "1e12", "input_length"),
        ("1024", "1025", "input_length 1025 takes 3 hash_ids of 512 tokens each, not 2"),
        ("-7", '"x"', r"hash_ids\[1\]"),
        ('1000, "input_length": 1024', 'NaN, "input_length": 1024', "timestamp"),
        ('"output_length": 1,', "", "missing .*output_length"),
    ],
)
def test_a_malformed_line_is_reported_by_number(read, old, new, message):
    with pytest.raises(BatonError, match=f"trace.jsonl, line 3: .*{message}"):
        read("\r\n" + CLEAN.replace(old, new))


def test_an_empty_trace_is_refused(read):
    with pytest.raises(BatonError, match="is empty"):
        read("\n")


def test_prompts_share_what_their_hash_ids_share_at_any_scale(read):
    trace = read()
    assert shared_lengths(trace) == [512, 1024, 512]
    assert shared_lengths(trace.clipped(600)) == [512, 600, 512]
    assert shared_lengths(trace.scaled(2)) == [1024, 2048, 1024]
    small = trace.scaled(1 / 32, 0.25)
    assert shared_lengths(small) == [16, 32, 16]
    assert [len(Prompts(16).token_ids(request)) for request in small.requests] == [35, 32, 49]
    assert [request.output_tokens for request in small.requests] == [10, 1, 2]


def test_a_salt_makes_other_prompts_within_the_vocabulary():
    first, second = (Prompts(512, 512, salt).token_ids(REQUESTS[0]) for salt in (1, 2))
    assert sum(a == b for a, b in zip(first, second, strict=True)) < 20
    assert 64 <= min(first) < 70 < 440 < max(first) < 448


def test_a_word_of_text_is_a_token():
    tokenizer = Tokenizer.from_file(str(smollm2() / "tokenizer.json"))
    assert len(tokenizer.encode(" " + Prompts(512).text(REQUESTS[2])).ids) == 1537


def test_a_rate_stretches_time(read):
    trace = read()
    assert trace.rate == 0.5
    assert [request.arrival_s for request in trace.at_rate(4).requests] == [0, 0, 0.5]
    with pytest.raises(BatonError, match="all arrive at once"):
        trace.first(2).at_rate(4)


@pytest.mark.parametrize(
    ("name", "count", "cached"), [("conversation_first2000", 2000, 0.294), ("toolagent_arxiv_first1000", 1000, 0.391)]
)
def test_published_traces_keep_their_sharing_when_scaled(reference_data, name, count, cached):
    trace = read_trace(reference_data / "traces" / f"{name}.jsonl")
    assert len(trace.requests) == count
    assert trace.ideal_hit_rate() == pytest.approx(cached, abs=0.0005)
    assert trace.scaled(1 / 32).ideal_hit_rate() == pytest.approx(cached, abs=0.002)


def test_each_turn_extends_its_own_conversation():
    shape = Conversations(count=3, turns=3, per_second=10, system_tokens=32, opening_tokens=50)
    workload = converse(shape)
    assert workload == converse(shape)
    conversations = {}
    for request in workload.requests:
        conversations.setdefault(request.hash_ids[2], []).append(Prompts(16).token_ids(request))
    assert [len(turns) for turns in conversations.values()] == [3, 3, 3]
    for turns in conversations.values():
        for earlier, later in itertools.pairwise(turns):
            assert len(later) > len(earlier) == shared_length(earlier, later)
    assert shared_length(*(turns[0] for turns in conversations.values())) == 32

"""Large, compressed and oddly encoded bodies, over HTTP and gRPC."""

import gzip
import json
import zlib
from unittest.mock import patch

import grpc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton.errors import RequestError
from baton.proto import inference_pb2 as pb
from baton.router.api import json_pieces, limits
from baton.router.api.json_input import read_object

BODY = {"prompt": "héllo 🙂", "max_tokens": 1}
SCALARS = st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.floats(allow_nan=False, allow_infinity=False)
TEXTS = st.text(st.sampled_from('ab"\\\n/é€🙂'), max_size=60)
VALUES = st.recursive(SCALARS | TEXTS, lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner), max_leaves=12)
DOCUMENTS = st.fixed_dictionaries({"prompt": st.lists(st.integers(0, 2**32), max_size=40) | VALUES, "other": VALUES})
TEXT_OF_DOCUMENTS = st.builds(
    lambda value, is_ascii, indent: json.dumps(value, ensure_ascii=is_ascii, indent=indent).encode(),
    DOCUMENTS,
    st.booleans(),
    st.sampled_from([None, 1]),
)


def in_small_pieces(data):
    with patch.object(json_pieces, "PIECE_BYTES", 32):
        return json.loads(json.dumps(json_pieces.PieceDecoder(data, "").decode(), default=list))


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(TEXT_OF_DOCUMENTS, st.integers(0), st.sampled_from([b"", b",", b'"', b"]", b"}", b"\\", b"0", b"-", b"\xff"]))
def test_decoding_in_pieces_agrees_with_the_standard_library_even_after_damage(data, place, byte):
    assert in_small_pieces(data) == json.loads(data)
    place %= len(data)
    damaged = data[:place] + byte + data[place + 1 :]
    try:
        expected = json.loads(damaged.decode())
        json.dumps(expected, ensure_ascii=False, allow_nan=False).encode()  # no lone surrogate, and no infinity
    except ValueError:
        with pytest.raises(RequestError):
            in_small_pieces(damaged)
    else:
        assert in_small_pieces(damaged) == expected


@pytest.mark.parametrize("padding", [0, 2**22], ids=["small", "large"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_body_reads_the_same_however_it_was_saved(encoding, padding):
    assert read_object((json.dumps(BODY, ensure_ascii=False) + "\r\n" + " " * padding).encode(encoding)) == BODY


@pytest.mark.parametrize(
    ("limit", "within", "past", "problem"),
    [
        ("MAX_JSON_VALUES", {"a": [0] * 98}, {"a": [0] * 99}, "100 JSON values"),
        ("MAX_PROMPT_TOKENS", {"prompt": [[0] * 50] * 2}, {"prompt": [[0] * 51] * 2}, "100 token ids"),
    ],
)
def test_the_limits_on_a_large_body_s_structure_are_exact(monkeypatch, limit, within, past, problem):
    monkeypatch.setattr(limits, limit, 100)
    assert read_object(json.dumps(within).encode().ljust(2**22))
    with pytest.raises(RequestError, match=problem):
        read_object(json.dumps(past).encode().ljust(2**22))


def test_a_body_that_is_small_enough_for_one_call_is_held_to_the_limit_on_values():
    with pytest.raises(RequestError, match="JSON values"):
        read_object(json.dumps({"a": [None] * limits.MAX_JSON_VALUES}).encode())


def test_a_large_body_gives_the_same_prompts_as_a_small_one(deepseek):
    prompts = [[5, 6, 7], [8]]
    body = json.dumps({"prompt": prompts, "max_tokens": 1})
    assert deepseek.http.post("/v1/completions", content=body.ljust(2**22)).status_code == 200
    assert [generation.prompt for generation in deepseek.backend.generations] == prompts


@pytest.mark.parametrize(("encoding", "compress"), [("gzip", gzip.compress), ("deflate", zlib.compress)])
def test_a_compressed_body_is_limited_by_its_real_size(deepseek, encoding, compress):
    def status(content):
        return deepseek.http.post(
            "/v1/completions", content=content, headers={"Content-Encoding": encoding}
        ).status_code

    body = json.dumps(BODY).encode()
    assert status(compress(body.ljust(2**22))) == 200
    assert status(compress(body.ljust(limits.MAX_BODY_BYTES + 1), 1)) == 413
    assert status(compress(body)[:-3]) == status(body) == 400


@pytest.mark.parametrize(
    ("method", "data", "code", "problem"),
    [
        ("Generate", pb.GenerateRequest(token_ids={"ids": [1] * 10**5}), "INVALID_ARGUMENT", "context length"),
        ("Generate", pb.GenerateRequest(stop_token_ids=[1] * 10**6), "RESOURCE_EXHAUSTED", "values"),
        ("Generate", pb.GenerateRequest(text="a", json_schema="[" + "0," * 10**6), "RESOURCE_EXHAUSTED", "values"),
        ("Generate", b"\xff", "INVALID_ARGUMENT", "not a valid GenerateRequest"),
        ("Generate", b"\xff" * 10**5, "INVALID_ARGUMENT", "not a valid GenerateRequest"),
        ("GetCluster", bytes(10**5), "RESOURCE_EXHAUSTED", "this method's limit"),
    ],
    ids=["token ids", "a packed list", "JSON", "short garbage", "long garbage", "a small method"],
)
def test_a_grpc_message_is_refused_before_it_is_parsed(deepseek, method, data, code, problem):
    data = data if isinstance(data, bytes) else data.SerializeToString()
    with grpc.insecure_channel(deepseek.address) as channel:
        call = channel.unary_stream(f"/baton.v1.Inference/{method}")(data)
        assert call.code().name == code
        assert problem in call.details()


def test_a_large_grpc_chat_gives_the_same_prompt_as_http(deepseek):
    deepseek.backend.max_length = 10**6
    messages = [{"role": "user", "content": "héllo 🙂 " * 10_000}]
    deepseek.grpc.generate(messages, max_tokens=1)
    deepseek.http.post("/v1/chat/completions", json={"messages": messages, "max_tokens": 1})
    over_grpc, over_http = deepseek.backend.generations
    assert over_grpc.prompt == over_http.prompt

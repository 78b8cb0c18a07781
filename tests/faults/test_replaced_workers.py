"""The only decode worker is lost in the middle of a reply, and another kind takes its place."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.dense_checkpoints import write_dense
from tests.support.lab import Lab
from tests.support.relay import Relay, stopping_after
from tests.support.served import joined, token_ids, wait_until

TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


@pytest.fixture
def lab(tmp_path):
    folder = write_dense(tmp_path / "model", "llama")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    with Lab(folder, tmp_path, "decode.cache_tokens=256") as lab:
        lab.relay = Relay(lab.config.router.worker_port)
        lab.settings.append(f"router.addresses=127.0.0.1:{lab.relay.port}")
        lab.router, lab.worker = lab.start("router"), lab.start("decode")
        lab.restore()
        yield lab
        lab.relay.close()
        assert lab.router.is_alive and "Traceback" not in lab.router.log


@pytest.mark.parametrize("difference", ["tensor", "model.block_tokens"])
def test_a_stream_does_not_go_on_with_other_weights_or_blocks(lab, new_prompt, tmp_path, difference):
    other = "model.block_tokens=8"
    if difference == "tensor":
        other = f"model.name={write_dense(tmp_path / 'other', 'llama', seed=1)}"
    prompt = new_prompt(100)
    right = token_ids(lab.complete(prompt, max_tokens=60))
    with stopping_after(lab, 5) as stopped:
        pending = lab.send(prompt, max_tokens=60, stream=True)
        wait_until(lambda: stopped)
        lab.dismiss(lab.worker)
    lab.start("decode", other)
    *events, last = pending.result()
    assert f"the model was replaced while serving this request: {difference}" in last["error"]["message"]
    assert joined(events)[0] == right[:5]
    assert len(token_ids(lab.complete(prompt, max_tokens=9))) == 9


def test_a_worker_whose_tokenizer_is_not_the_routers_is_refused(lab, tmp_path):
    path = write_dense(tmp_path / "other", "llama") / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    path.write_text(json.dumps(tokenizer))
    lab.dismiss(lab.worker)
    stranger = lab.start("decode", f"model.name={path.parent}")
    wait_until(lambda: not stranger.is_alive, timeout_s=60)
    assert "the router refused this worker: the tokenizer is" in stranger.log


def test_a_chat_without_max_tokens_moves_to_a_smaller_pool(lab):
    body = {"messages": [{"role": "user", "content": "Hello"}], "temperature": 0, "ignore_eos": True, "timeout": 60}
    body["return_token_ids"] = True
    whole = lab.call("/v1/chat/completions", body)
    with ThreadPoolExecutor() as pool:
        with stopping_after(lab, 5) as stopped:
            pending = pool.submit(lab.call, "/v1/chat/completions", body)
            wait_until(lambda: stopped)
            lab.dismiss(lab.worker)
        lab.start("decode", "decode.cache_tokens=64")
        moved = pending.result()
    assert (whole["usage"]["total_tokens"], moved["usage"]["total_tokens"]) == (256, 64)
    assert token_ids(moved) == token_ids(whole)[: len(token_ids(moved))]
    assert (moved["choices"][0]["finish_reason"], moved["baton"]["migrations"]) == ("length", 1)

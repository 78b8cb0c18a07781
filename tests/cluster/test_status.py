import io
import json

from baton.cli.status import show_status


def test_only_broken_links_are_listed_below_the_workers(monkeypatch, capsys):
    worker = {"state": "ready", "host": "a", "pid": 1, "requests": 0, "blocks_pinned": 0, "cache_usage": 0}
    worker |= {"role": "decode", "tiers": {}}

    def printed(links):
        workers = [worker | {"id": "decode-1", "transport": "nixl/ucx", "links": links}]
        answer = io.StringIO(json.dumps({"workers": workers, "decisions": [], "planner": {"moves": []}}))
        monkeypatch.setattr("baton.cli.status.call", lambda url, path: answer)
        show_status("http://127.0.0.1:1")
        return capsys.readouterr().out

    assert "Broken" not in printed({"prefill-1": 1e9})
    broken = printed({"prefill-1": 1e9, "prefill-2": 0}).partition("Broken KV links")[2]
    assert "decode-1 cannot read from prefill-2" in broken and "prefill-1" not in broken

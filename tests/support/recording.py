"""Watches a method without changing what it does."""


def record_calls(monkeypatch, owner, method):
    """A list that gains (arguments, result) at each call of the method."""
    calls, original = [], getattr(owner, method)

    def recording(*arguments, **options):
        calls.append((arguments, original(*arguments, **options)))
        return calls[-1][1]

    monkeypatch.setattr(owner, method, recording)
    return calls

"""The router's Prometheus metrics."""

from prometheus_client import Counter, Histogram

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)

REQUESTS = Counter("baton_requests", "Requests that produced a token", ["route", "reason"])
UNCACHED_TOKENS = Histogram(
    "baton_uncached_tokens", "Prompt tokens that the decode worker lacked", buckets=[4**power for power in range(2, 11)]
)
FIRST_TOKEN = Histogram("baton_first_token_seconds", "From routing a request to its first token", buckets=_SECONDS)
INTER_TOKEN = Histogram("baton_inter_token_seconds", "Between two tokens of a request", buckets=_SECONDS)
TRANSFERRED_BYTES = Counter("baton_transferred_bytes", "KV moved by completed hand-offs")
FAILED_HANDOFFS = Counter("baton_failed_handoffs", "Hand-offs that were retried or computed locally", ["reason"])
MIGRATIONS = Counter("baton_migrations", "Requests moved off a lost decode worker")

"""The KV links of a running cluster, as its router lists them."""

from typing import Any, NamedTuple


class Link(NamedTuple):
    prefill: dict[str, Any]
    decode: dict[str, Any]

    @property
    def bytes_per_s(self) -> float | None:
        """None until it has been measured, and 0 while it is broken."""
        return self.decode["links"].get(self.prefill["id"])

    def __str__(self) -> str:
        speed, ends = self.bytes_per_s, " -> ".join(f"{each['id']} on {each['host']}" for each in self)
        measured = "not measured yet" if speed is None else f"{speed / 1e9:.2f} GB/s" if speed else "broken"
        return f"{ends}: {self.decode['transport'].partition(' ')[0]}, {measured}"


def links_of(listed: list[dict[str, Any]]) -> list[Link]:
    """`listed` are the workers in the reply to GET /v1/cluster."""
    workers = [worker for worker in listed if worker["state"] != "loading"]
    prefills, decodes = ([each for each in workers if each["role"] == role] for role in ("prefill", "decode"))
    return [Link(prefill, decode) for prefill in prefills for decode in decodes]

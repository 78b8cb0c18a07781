"""The types and constants that the reference and the kernels share."""

from typing import NamedTuple


class Routing(NamedTuple):
    experts: int
    top_k: int
    shared: int  # experts that every token visits, numbered after the others
    normalise: bool  # the chosen experts' weights sum to 1

"""The lists of modules in a `quantization_config`."""

import fnmatch
import itertools
import re
from collections.abc import Callable, Iterable

from baton.errors import CheckpointError

Targets = Callable[[str], bool]  # given a module's name


def every_module(name: str) -> bool:
    return True


def modules(patterns: Iterable[str]) -> Targets:
    """Each pattern is `re:` and a regular expression, or a glob for the end of the name of a module or its parent.

    Plain names go into a set, because a config may list every matrix of every expert.
    """
    names, expressions = set(), []
    for pattern in patterns:
        if pattern.startswith("re:"):
            expressions.append(_compile(pattern[3:]))
        elif re.search(r"[*?\[]", pattern):
            expressions += [re.compile(fnmatch.translate(f"*{pattern}{rest}")) for rest in ("", ".*")]
        else:
            names.add(pattern.strip("."))

    def matches(name: str) -> bool:
        parts = name.split(".")
        runs = (".".join(parts[start:stop]) for start, stop in itertools.combinations(range(len(parts) + 1), 2))
        return name in names or any(each.match(name) for each in expressions) or not names.isdisjoint(runs)

    return matches


def _compile(expression: str) -> re.Pattern[str]:
    try:
        return re.compile(expression)
    except re.error as error:
        raise CheckpointError(f"quantization_config: {expression!r} is no regular expression: {error}") from error

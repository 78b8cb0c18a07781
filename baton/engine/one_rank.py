"""Builds the engine of one rank of a worker, whose other ranks are emulated."""

from typing import NamedTuple

from msgspec.structs import replace

from baton.config.schema import Config, Role
from baton.distributed.emulated_group import EmulatedGroup, Interconnect
from baton.distributed.process_group import ONE_RANK, Ranks
from baton.engine.engine import Engine
from baton.engine.lockstep import LockstepEngine, Proposal
from baton.engine.runner.runner import Runner
from baton.engine.runner.step import Step
from baton.engine.startup import build_engine
from baton.models.registry import LoadedModel, load_model


class OneRank(NamedTuple):
    loaded: LoadedModel
    engine: Engine
    runner: Runner


def build_one_rank(config: Config, role: Role, interconnect: Interconnect | None = None) -> OneRank:
    """It is the last rank, whose tokens see the most context. Under attention DP, all are as busy as it is."""
    settings = config.worker(role)
    group = EmulatedGroup(settings.tp - 1, settings.tp, interconnect=interconnect)
    ranks = Ranks.of(group, settings) if settings.tp > 1 else ONE_RANK
    loaded = load_model(config.model, config.speculation, gpu=settings.gpu or 0, ranks=ranks)

    def answer(message: Step | Proposal) -> None:
        if isinstance(message, Proposal) and isinstance(engine, LockstepEngine):
            for sibling in range(group.rank):
                engine.hear(replace(message, rank=sibling))

    engine, runner = build_engine(loaded, settings, generates=role == "decode", report=lambda _: None, tell=answer)
    return OneRank(loaded, engine, runner)

"""Puts a worker together from a loaded model, a device and NIXL."""

import uuid
from collections.abc import Callable

from msgspec.structs import replace

from baton import messages as m
from baton.chat.loading import tokenizer_digest
from baton.config.schema import Config, Role
from baton.engine.engine import Engine
from baton.engine.lockstep import Proposal
from baton.engine.runner.runner import Runner
from baton.engine.runner.step import Step
from baton.engine.sampling.grammar_compiler import GrammarCompiler
from baton.engine.startup import build_engine
from baton.kv_transfer.agent import Agent
from baton.kv_transfer.device_staging import DeviceStaging
from baton.kv_transfer.rank_part import Done, Order, RankPart
from baton.kv_transfer.rank_transport import RankTransport
from baton.kv_transfer.reader import Reader
from baton.kv_transfer.replica import Replica
from baton.kv_transfer.staging import staging_bytes
from baton.models.registry import LoadedModel
from baton.worker.behaviour import Behaviours
from baton.worker.stores import open_stores
from baton.worker.worker import ServedModel, Worker

Report = Callable[[str], None]
Tell = Callable[[Step | Proposal | Order | Done], None]  # reaches the worker's other ranks


def start_engine(loaded: LoadedModel, config: Config, role: Role, report: Report, tell: Tell) -> tuple[Engine, Runner]:
    reserved = staging_bytes(loaded.model.cache_spec, config.transfer)
    generates = role == "decode" or not config.why_roles_are_fixed()  # it may be asked to later
    return build_engine(
        loaded, config.worker(role), generates=generates, staging_bytes=reserved, report=report, tell=tell
    )


def start_transfers(name: str, loaded: LoadedModel, runner: Runner, config: Config) -> RankPart:
    """All the ranks that share a cache start theirs at once."""
    group, settings = loaded.ranks.replica, config.transfer
    staging = DeviceStaging(loaded.model.cache_spec, runner.cache, settings, group.rank, group.size)
    agent = Agent(f"{name}-{uuid.uuid4().hex}", staging.buffer, settings.interfaces)
    transport = RankTransport(staging, Reader(agent, loaded.device, staging.slot_bytes))
    first, *others = group.exchange(transport.endpoint, m.Endpoint)
    return RankPart(staging, transport, replace(first, others=tuple(others)), settings.timeout_s)


def build_worker(
    identity: m.Identity,
    behaviours: Behaviours,
    loaded: LoadedModel,
    config: Config,
    report: Report = lambda activity: None,
    tell: Tell = lambda message: None,
) -> tuple[Worker, Runner]:
    fingerprint = {m.TOKENIZER: tokenizer_digest(loaded.folder)} | loaded.fingerprint
    grammars = GrammarCompiler(loaded.folder, loaded.model.vocab_size)
    engine, runner = start_engine(loaded, config, identity.role, report, tell)
    if config.cache.disk_path:
        report("opening cache.disk_path")
    stores = open_stores(identity, loaded, config)
    model = ServedModel(fingerprint, loaded.model.vocab_size, grammars.compile)
    own = start_transfers(identity.id, loaded, runner, config)
    if loaded.ranks.replica.size == 1:
        return Worker(identity, behaviours, config, model, engine, own.staging, own.transport, stores), runner
    replica = Replica(loaded.model.cache_spec, config.transfer, own, tell)
    return Worker(identity, behaviours, config, model, engine, replica, replica, stores), runner

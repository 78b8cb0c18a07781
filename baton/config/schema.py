"""Every setting, with its type and default. docs/configuration.md describes each."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from baton.errors import ConfigError

Role = Literal["prefill", "decode"]
LogLevel = Literal["debug", "info", "warning", "error", "critical"]
Count = Annotated[int, Meta(ge=0)]
Positive = Annotated[int, Meta(gt=0)]
Port = Annotated[int, Meta(ge=0, le=65535)]
Fraction = Annotated[float, Meta(gt=0, le=1)]
Seconds = Annotated[float, Meta(gt=0)]

# What the workers on one device take between them, unless memory_fraction says otherwise.
GPU_SHARE = 0.9
RAM_SHARE = 0.25
LAYOUT_KEYS = ("tp", "ep", "attention_dp", "attention_cp", "nodes")  # how a worker's ranks divide the model


class Section(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class ModelConfig(Section, frozen=True):
    name: str = "HuggingFaceTB/SmolLM2-135M-Instruct"  # a hub name or a folder
    device: Literal["auto", "cpu", "cuda"] = "auto"
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    kv_cache: Literal["native", "unrounded"] = "native"
    weights: Literal["checkpoint", "random"] = "checkpoint"
    attention_rows: Literal["auto", "bf16", "fp8", "fp4"] = "auto"  # of a native cache, where the family has a choice
    index_rows: Literal["auto", "fp8", "fp4"] = "auto"
    state_dtype: Literal["float32", "bfloat16", "float16"] = "float32"  # of recurrent state
    lookup_tables: Literal["auto", "device", "pinned", "mapped"] = "auto"
    decoder_replay: bool = True
    encoder_replay: bool = False
    replay_on_generation: bool = False
    max_length: Positive | None = None  # prompt plus reply; None takes the model's own limit
    block_tokens: Literal[8, 16, 32, 64, 128, 256] | None = None  # None lets the model choose


class SpeculationConfig(Section, frozen=True):
    method: Literal["auto", "none", "ngram"] = "auto"  # auto: the checkpoint's draft model, if it has one
    draft_tokens: Annotated[int, Meta(ge=1, le=7)] | None = None  # 7 drafts and their token fit a block of 8
    shorten: bool = True

    def drafts(self, checkpoint_default: int = 0) -> int:
        """The most that a step verifies, given what the checkpoint's draft model proposes (0 if it has none)."""
        default = {"auto": checkpoint_default, "none": 0, "ngram": 4}[self.method]
        return default and (self.draft_tokens or default)


NO_SPECULATION = SpeculationConfig(method="none")


class WorkerConfig(Section, frozen=True):
    workers: Count = 1  # how many `baton serve` starts
    tp: Positive = 1  # ranks in a worker: a process and a device each
    ep: Positive = 1  # expert-parallel groups; the tp / ep ranks of a group shard each of its experts
    attention_dp: bool = False  # each rank serves requests of its own, and only routed experts are spread
    attention_cp: bool = False  # each rank runs a part of every step's tokens, and only routed experts are spread
    nodes: Positive = 1  # machines that a worker spans, with tp / nodes ranks on each
    node: Count = 0  # which of them this is
    first_node: str = ""  # the host of node 0, where the ranks meet
    rank_port: Port = 7411  # and the port there, if there are several nodes
    gpu: Count | None = None  # the first rank's, among the visible GPUs; None lets the launcher choose
    memory_fraction: Fraction | None = None  # for each rank
    threads: Positive | None = None  # CPU threads for each rank; None splits the cores among the ranks
    cache_tokens: Positive | None = None  # a cap on the history pool, below what memory allows
    max_running: Positive | None = None  # None: 64, or on a GPU up to 256, as its memory allows
    max_waiting: Count = 1024
    step_tokens: Positive | None = None  # None: 8192 on a GPU, 512 on a CPU
    overlap: bool = True
    cuda_graphs: bool = True
    stall_s: Seconds = 120.0  # a worker that finishes no step for this long prints its stack and exits
    heartbeat_file: str = ""  # for probes: made once the worker serves, and touched every tenth of stall_s

    @property
    def ranks_per_node(self) -> int:
        return self.tp // self.nodes

    @property
    def caches(self) -> int:
        """How many separate KV caches the worker has. Routers list each as a worker."""
        return self.tp if self.attention_dp else 1


class RouterConfig(Section, frozen=True):
    host: str = "127.0.0.1"  # HTTP and gRPC
    port: Port = 8000
    grpc_port: Port = 50051
    worker_host: str = "127.0.0.1"  # where the router listens for workers, and where they look for it
    worker_port: Port = 7410
    addresses: str = ""  # the routers that workers join instead: host or host:port, with commas
    max_top_logprobs: Count = 20
    model_name: str = ""  # what clients call the model, if not model.name
    request_timeout_s: Seconds | None = None
    drain_s: Seconds = 30.0  # after SIGTERM, how long a router or worker goes on with what it has
    wait_for_worker_s: Seconds = 60.0  # how long a request whose decode worker was lost waits for another
    otlp_endpoint: str = ""  # an OTLP/HTTP collector for traces, such as http://collector:4318


class SecurityConfig(Section, frozen=True):
    tls_cert: str = ""  # PEM files, for HTTP and gRPC alike
    tls_key: str = ""
    image_hosts: str = ""  # where image URLs may point: host or host:port, with commas
    allow_insecure: bool = False  # listen beyond loopback without keys, TLS or the cluster secret


class PolicyConfig(Section, frozen=True):
    type: Literal["threshold", "adaptive", "always_remote", "always_local", "plugin"] = "adaptive"
    max_local_prefill_tokens: Count = 512
    remote_without_match: bool = False  # under threshold, a prompt with nothing cached goes remote however short
    first_token_ms: Annotated[float, Meta(gt=0)] = 2000.0  # the targets of adaptive
    gap_ms: Annotated[float, Meta(gt=0)] = 50.0
    plugin: str = ""  # package.module:Class, for the type `plugin`
    pull: Literal["auto", "always", "never"] = "auto"  # whether prefill workers fetch what decode workers have cached
    file: str = ""  # the router follows edits to this file's policy; by default, the file of --config


class TransferConfig(Section, frozen=True):
    interfaces: str = "lo"  # the network devices that UCX may use: names with commas, or "all"
    parcel_kib: Positive = 32 * 1024
    staging_parcels: Positive = 8
    timeout_s: Seconds = 8.0  # for one read, and for a silent peer
    min_gb_per_s: Annotated[float, Meta(ge=0)] = 0.0  # a slower link counts as broken
    allow_tcp: bool = False  # start although the machine's RDMA ports would go unused


class CacheConfig(Section, frozen=True):
    host_gb: Annotated[float, Meta(ge=0, le=10**6)] | None = (
        None  # for each worker; None takes a share of the machine's
    )
    disk_path: str = ""  # a folder, local or shared by all workers; empty keeps nothing on disk
    disk_gb: Annotated[float, Meta(gt=0, le=10**9)] = 100.0  # for all the workers that share the folder
    disk_ttl_h: Annotated[float, Meta(gt=0)] = 72.0  # since a block was last used


class PlannerConfig(Section, frozen=True):
    enabled: bool = False  # move workers between the roles as the load changes
    window_s: Seconds = 10.0  # over which the load is averaged


class RayConfig(Section, frozen=True):
    address: str = ""  # the head's host:port; without one, `baton up` starts Ray on this machine
    name: str = "baton"  # tells apart the clusters on one Ray
    routers: Positive = 1
    max_workers: Positive | None = None  # with load, the workers of both roles together grow up to this
    scale_down_s: Seconds = 300.0  # how long a worker must have been spare before it is stopped


class LogConfig(Section, frozen=True):
    level: LogLevel = "info"


class Config(Section, frozen=True):
    model: ModelConfig = field(default_factory=ModelConfig)
    speculation: SpeculationConfig = field(default_factory=SpeculationConfig)
    security: SecurityConfig = field(default_factory=SecurityConfig)
    router: RouterConfig = field(default_factory=RouterConfig)
    policy: PolicyConfig = field(default_factory=PolicyConfig)
    prefill: WorkerConfig = field(default_factory=WorkerConfig)
    decode: WorkerConfig = field(default_factory=WorkerConfig)
    transfer: TransferConfig = field(default_factory=TransferConfig)
    cache: CacheConfig = field(default_factory=CacheConfig)
    planner: PlannerConfig = field(default_factory=PlannerConfig)
    ray: RayConfig = field(default_factory=RayConfig)
    log: LogConfig = field(default_factory=LogConfig)

    def __post_init__(self) -> None:
        if self.model.replay_on_generation and not self.model.decoder_replay:
            raise ConfigError("model.replay_on_generation needs model.decoder_replay, which is false")
        for role, worker in (("prefill", self.prefill), ("decode", self.decode)):
            for key, count in (("ep", worker.ep), ("nodes", worker.nodes)):
                if worker.tp % count:
                    raise ConfigError(f"{role}.{key} is {count}, which must divide the {worker.tp} ranks of {role}.tp")
            if worker.attention_dp and worker.attention_cp:
                raise ConfigError(
                    f"{role}.attention_dp and {role}.attention_cp are both set; a worker takes one of them"
                )
            if worker.node >= worker.nodes:
                raise ConfigError(f"{role}.node is {worker.node}, which must be below {role}.nodes, {worker.nodes}")

    def worker(self, role: Role) -> WorkerConfig:
        return self.prefill if role == "prefill" else self.decode

    def why_roles_are_fixed(self) -> str:
        """Empty if a worker can change its role in place."""
        if self.model.replay_on_generation:
            return "with model.replay_on_generation the roles load different weights"
        for key in LAYOUT_KEYS:
            if (prefill := getattr(self.prefill, key)) != (decode := getattr(self.decode, key)):
                return f"the roles' layouts differ: prefill.{key} is {prefill} and decode.{key} is {decode}".lower()
        return ""

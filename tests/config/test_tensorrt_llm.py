import pytest

from baton.config.load import load_config
from baton.config.schema import PolicyConfig
from baton.errors import ConfigError

SERVERS = "context_servers:\ngeneration_servers:\n"
BYPASS = "conditional_disagg_config:\n  max_local_prefill_length: 64\n"


@pytest.fixture
def load(tmp_path):
    def load(content, *overrides):
        (tmp_path / "disagg.yaml").write_text(content)
        return load_config(tmp_path / "disagg.yaml", overrides)

    return load


def unused_keys(caplog):
    (warning,) = caplog.messages
    return set(warning.partition("no effect here: ")[2].split(", "))


def threshold(tokens, remote_without_match):
    return PolicyConfig(type="threshold", max_local_prefill_tokens=tokens, remote_without_match=remote_without_match)


def test_settings_are_translated_and_inherited(load, caplog):
    config = load(
        """
        model: some/model
        hostname: 127.0.0.2
        port: "9000"
        backend: pytorch
        max_batch_size: 8
        context_servers:
          num_instances: 3
          max_batch_size: 8.0
          max_num_tokens: 2048
          max_seq_len: 1024
          tensor_parallel_size: 4
          pipeline_parallel_size: 2
          context_parallel_size: 2
          disable_overlap_scheduler: True
          cuda_graph_config:
        generation_servers:
          tensor_parallel_size: 1
          max_seq_len: 4096
          router: {type: kv_cache_aware}
          cuda_graph_config: {enable_padding: true}
          kv_cache_config: {max_tokens: 50000, tokens_per_block: 64, enable_block_reuse: false}
        """,
        "decode.workers=5",
    )
    assert config == load_config(
        overrides=[
            *("model.name=some/model", "model.max_length=4096", "model.block_tokens=64", "policy.type=always_remote"),
            *("router.host=127.0.0.2", "router.port=9000", "prefill.max_running=8", "decode.max_running=8"),
            *("prefill.workers=3", "prefill.step_tokens=2048", "prefill.overlap=false", "prefill.cuda_graphs=false"),
            *("decode.workers=5", "decode.cache_tokens=50000", "prefill.tp=4"),
        ]
    )
    assert unused_keys(caplog) == {
        "backend",
        "context_servers.max_seq_len",
        "context_servers.pipeline_parallel_size",
        "context_servers.context_parallel_size",
        "generation_servers.cuda_graph_config.enable_padding",
        "generation_servers.kv_cache_config.enable_block_reuse",
    }


@pytest.mark.parametrize(
    ("keys", "ep", "attention_dp"),
    [
        ("", 1, False),
        ("enable_attention_dp: true", 1, True),
        ("moe_expert_parallel_size: 8, enable_attention_dp: true", 8, True),
        ("moe_tensor_parallel_size: 2", 4, False),
        ("moe_tensor_parallel_size: 4, moe_expert_parallel_size: 2", 2, False),
        ("moe_tensor_parallel_size: null, moe_expert_parallel_size: -1", 1, False),
    ],
)
def test_a_layout_is_translated(load, caplog, keys, ep, attention_dp):
    config = load(f"tensor_parallel_size: 8\ngeneration_servers: {{{keys}}}")
    assert (config.decode.tp, config.decode.ep, config.decode.attention_dp) == (8, ep, attention_dp)
    assert (config.prefill.tp, config.prefill.ep, config.prefill.attention_dp) == (8, 1, False)
    assert not caplog.messages


@pytest.mark.parametrize(
    ("content", "policy"),
    [
        (SERVERS, PolicyConfig(type="always_remote")),
        (f"{SERVERS}conditional_disagg_config:\n", PolicyConfig(type="always_remote")),
        ("context_servers: {num_instances: 0}", PolicyConfig(type="always_local")),
        (SERVERS + BYPASS, threshold(64, True)),
        (SERVERS + BYPASS.replace("64", ""), threshold(0, True)),
        (f"{SERVERS}{BYPASS}bounded_replay_on_generation: true", threshold(64, False)),
    ],
)
def test_the_bypass_rule(load, caplog, content, policy):
    config = load(content)
    assert config.policy == policy
    assert config.model.replay_on_generation == ("bounded_replay" in content)
    assert not caplog.messages


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("max_batch_size: 1\ncontext_servers:\n  max_batch_size: 2", "line 3: context_servers.max_batch_size differs"),
        ("context_servers: {model: a}\ngeneration_servers: {model: b}", "must have the same model"),
        ("context_servers:\n  urls: ['a:1', 'a:2']", "line 2: context_servers has 2 urls, but num_instances is 1"),
        ("context_servers:\n  num_instances: two", "line 2: num_instances cannot be 'two'"),
        (f"{SERVERS}  moe_expert_parallel_size: 2", "line 3: the 1 ranks .* by moe_expert_parallel_size 2"),
        (f"{SERVERS}  tensor_parallel_size: 4\n  moe_tensor_parallel_size: 3", "line 4: .* moe_tensor_parallel_size 3"),
        (f"moe_expert_parallel_size: 1\n{SERVERS}  moe_expert_parallel_size: 2", "line 4: .* differs"),
        (SERVERS + BYPASS.replace("length", "lenght"), "line 4: .* did you mean max_local_prefill_length"),
        (SERVERS + BYPASS.replace("disagg", "disag"), "line 3: .* did you mean conditional_disagg_config"),
        (f"{SERVERS}security:\n  tls_cert: a.pem", "line 3: .* cannot hold Baton's section security"),
    ],
)
def test_a_mistake_is_named(load, content, message):
    with pytest.raises(ConfigError, match=message):
        load(content)


def test_the_warning_points_out_a_likely_misspelling(load, caplog):
    load("context_servers:\n  num_instance: 2")
    assert "line 2: did you mean num_instances?" in caplog.text


@pytest.mark.parametrize(
    ("sample", "workers", "policy", "unused"),
    [
        ("conditional", (1, 1), threshold(100, True), "context_servers.router.type"),
        ("cache_aware_balance", (2, 2), PolicyConfig(type="always_remote"), "generation_servers.urls"),
        ("ctxtp2_gentp1", (1, 2), PolicyConfig(type="always_remote"), "context_servers.router.type"),
    ],
)
def test_published_files_load_as_they_are(reference_data, caplog, sample, workers, policy, unused):
    config = load_config(reference_data / "samples" / "trtllm" / f"disagg_config_{sample}.yaml")
    assert config.model.name == "TinyLlama/TinyLlama-1.1B-Chat-v1.0"
    assert ((config.prefill.workers, config.decode.workers), config.policy) == (workers, policy)
    assert (config.prefill.tp, config.decode.tp) == (2 if "ctxtp2" in sample else 1, 1)
    assert not any((config.prefill.overlap, config.decode.overlap, config.decode.cuda_graphs))
    assert unused_keys(caplog) > {"backend", unused}

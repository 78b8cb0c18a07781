"""Simulates V4.1 on 8 H200s under the load of NVIDIA's published figures: python -m benchmarks.simulated_agents

One prefill worker and one decode worker have four ranks each. Their steps were timed on one rank, with random weights.
"""

import argparse
from pathlib import Path
from statistics import median

from baton.bench.simulation.cluster import Simulator
from baton.bench.simulation.costs import read_costs
from baton.bench.summary import Targets, summarise
from baton.bench.synthetic import converse, long_agents
from baton.config.load import load_config

COSTS = Path(__file__).parents[1] / "examples" / "costs"
CLIENTS, CONVERSATIONS = 64, 192
# ai-dynamo/dynamo, recipes/deepseek-v4.1-flash/perf/README.md: vLLM, disaggregated, three drafts
PUBLISHED = "Dynamo, as published", 359, 51, 0.18, 35


def show(name: str, per_gpu: float, per_stream: float, first_s: float, late_first_s: float, note: str = "") -> None:
    print(f"{name:<34}{per_gpu:>14,.0f}{per_stream:>12.0f}{first_s:>17.2f}{late_first_s:>7.2f}  {note}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prefill-costs", type=Path, default=COSTS / "v41-h200-cp4.json")
    parser.add_argument("--costs", type=Path, default=COSTS / "v41-h200-dp4.json")
    parser.add_argument(
        "--acceptance", type=float, nargs="+", default=[0.7, 0], help="of a draft, if the last was right"
    )
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    prefill, decode = read_costs(arguments.prefill_costs), read_costs(arguments.costs)
    config, load = load_config(overrides=arguments.set), converse(long_agents(CONVERSATIONS))
    print(f"{'':<34}{'tokens/s/GPU':>14}{'a stream':>12}{'first token p50':>17}{'p90':>7}")
    show(*PUBLISHED)
    for acceptance in arguments.acceptance:
        simulator = Simulator(load, decode, 50e9, acceptance=acceptance, prefill_costs=prefill)
        recording = simulator.run_clients(config, CLIENTS)
        summary = summarise(recording, Targets())
        assert summary.first_token_s and not summary.failed
        show(
            f"Baton, simulated, acceptance {acceptance:g}",
            summary.output_tokens_per_s / (prefill.ranks + decode.ranks),
            median(filter(None, (each.stream_tokens_per_s for each in recording.records))),
            summary.first_token_s.p50,
            summary.first_token_s.p90,
            f"{summary.hit_rate:.0%} cached, {summary.routes}, acceptance length {summary.acceptance_length or 1:.2f}",
        )


if __name__ == "__main__":
    main()

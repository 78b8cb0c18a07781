#!/usr/bin/env bash
# Runs this machine as a Ray node for `baton up`, until it is stopped.
#
#   examples/ray_node.sh HEAD_ADDRESS OWN_ADDRESS [options of `ray start`]
#
# The machine whose two addresses are equal is the head. Start it first. Routers and workers take their secrets from
# this script's environment, so give every node the same RAY_AUTH_TOKEN, BATON_CLUSTER_SECRET and BATON_API_KEYS, and
# HF_TOKEN if the model needs one.
set -euo pipefail

usage="usage: $0 HEAD_ADDRESS OWN_ADDRESS [options of ray start]"
head=${1:?$usage}
own=${2:?$usage}
shift 2
: "${RAY_AUTH_TOKEN:?make one with: openssl rand -hex 32}" "${BATON_CLUSTER_SECRET:?make one with: openssl rand -hex 32}"
export RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
export RAY_worker_niceness=0  # or routers and workers would yield to every other process

if [ "$own" = "$head" ]; then
  role=(--head --port=6379 --include-dashboard=false)
else
  role=(--address="$head:6379")
fi
exec ray start "${role[@]}" --node-ip-address="$own" --disable-usage-stats --block "$@"

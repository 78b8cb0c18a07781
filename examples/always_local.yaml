# yaml-language-server: $schema=../docs/config.schema.json
# Aggregated serving: decode workers compute their own prompts, so no prefill worker is started.
policy:
  type: always_local
prefill:
  workers: 0

# yaml-language-server: $schema=../docs/config.schema.json
# Classic disaggregation: every prompt goes through a prefill worker, unless none is available.
policy:
  type: always_remote

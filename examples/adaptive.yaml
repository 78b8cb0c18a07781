# yaml-language-server: $schema=../docs/config.schema.json
# The default policy. Each request's limit follows from these targets and from what the workers measure as they run.
policy:
  type: adaptive
  first_token_ms: 2000
  gap_ms: 50

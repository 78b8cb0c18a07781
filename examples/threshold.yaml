# yaml-language-server: $schema=../docs/config.schema.json
# A fixed limit. A prompt runs on the decode worker when at most this many of its tokens are uncached there,
# and otherwise goes through a prefill worker.
policy:
  type: threshold
  max_local_prefill_tokens: 512

# yaml-language-server: $schema=../docs/config.schema.json
# DeepSeek-V4.1-Flash on two workers of 4 H200s each, for `baton up`. This layout has not been run.
# A worker's GPUs share about 307 GB of weights. Its node also needs 189 GiB of RAM for the Engram tables.
ray:
  address: ray-head.example:6379
model:
  name: /models/DeepSeek-V4.1-Flash  # on every node
  device: cuda
  lookup_tables: pinned
router:
  host: 0.0.0.0
security:
  tls_cert: /etc/baton/tls.crt
  tls_key: /etc/baton/tls.key
transfer:
  interfaces: all  # with the RDMA ports
prefill:
  tp: 4
  ep: 4
  attention_cp: true  # which gives the same bits as attention_dp, at the same tp and ep
  threads: 4
decode:
  tp: 4
  ep: 4
  attention_dp: true  # with one KV head, ranks that shared requests would each hold the whole cache
  threads: 4

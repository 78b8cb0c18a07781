# yaml-language-server: $schema=../docs/config.schema.json
# For `baton up`, on nodes started by ray_node.sh. Each rank takes one GPU, if Ray has any.
ray:
  address: ray-head.example:6379
  routers: 2
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
router:
  host: 0.0.0.0
security:  # files on every node
  tls_cert: /etc/baton/tls.crt
  tls_key: /etc/baton/tls.key
prefill:
  workers: 2
  threads: 4
decode:
  workers: 2
  threads: 4

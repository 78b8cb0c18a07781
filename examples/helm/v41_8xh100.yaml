# Chart values for DeepSeek-V4.1-Flash on workers of 8 H100s. This layout has not been run.
# For workers of 4 H200s, make tp and ep 4. Add the image, tlsSecret and secrets of docs/deployment.md.
model:
  name: /mnt/models/DeepSeek-V4.1-Flash
  volume: {persistentVolumeClaim: {claimName: models, readOnly: true}}  # ReadOnlyMany or ReadWriteMany
settings:
  model: {lookup_tables: pinned}
  prefill: {tp: 8, ep: 8, attention_cp: true, threads: 4}
  decode: {tp: 8, ep: 8, attention_dp: true, threads: 4}
prefill: &pool
  replicas: 1
  rdmaResource: rdma/hca_shared_devices_a  # RoCE also needs `networks` or `hostNetwork`
  resources:
    requests: {cpu: "32", memory: 320Gi}  # each pod holds the 189 GiB of Engram tables
decode: *pool

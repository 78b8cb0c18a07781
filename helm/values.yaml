# docs/deployment.md explains these, and values.schema.json checks them.
image:
  repository: baton  # built from the Dockerfile, and pushed where the nodes can pull it
  tag: ""  # the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: []

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct  # a hub name, or a folder under /mnt/models
  volume: {}  # any volume source, mounted read-only at /mnt/models; every node must be able to mount it at once
  cacheVolume: {}  # any volume source, for hub downloads and compiled kernels; an emptyDir without one
  hubTokenSecret: ""  # a Secret whose key `token` is a hub token

secrets:
  existing: ""  # a Secret with the keys cluster-secret, api-keys and, for the ServiceMonitor, metrics-key
  clusterSecret: ""  # or give the values here
  apiKeys: []
  adminKeys: []  # for changes of role, drains and flushes; in an existing Secret, the key admin-keys

tlsSecret: ""  # a kubernetes.io/tls Secret, for HTTP and gRPC
allowInsecure: false  # do without TLS or API keys, as behind a gateway that has its own

diskCache:
  volume: {}  # any volume source, for cache.disk_path; workers share what they save if all mount the same one

policy: {}  # the `policy` section of docs/configuration.md; edits need no restart
settings: {}  # its other sections, with each role's tp and nodes; edits need new pods

router:
  replicas: 2
  serviceType: ClusterIP
  startupSeconds: 300
  resources:
    requests: {cpu: "1", memory: 1Gi}
  env: []
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

prefill:
  replicas: 1  # workers, each of settings.prefill.nodes pods
  maxReplicas: 0  # above 0, the pool grows with its load from `replicas` up to this
  gpuResource: nvidia.com/gpu  # a pod takes one for each of its ranks; empty serves on the CPU
  rdmaResource: ""  # such as rdma/hca_shared_devices_a
  networks: []  # Multus attachments, which bring a RoCE card's network device into the pod
  hostNetwork: false  # or share the node's devices; then no network policy protects these pods
  runAsRoot: false  # with IPC_LOCK alone, for RDMA where the container runtime limits locked memory
  startupSeconds: 7200  # to fetch and load the model: 510 GB take 85 minutes at 100 MB/s
  resources:  # of each pod
    requests: {cpu: "4", memory: 16Gi}
  env: []
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

decode:
  replicas: 2
  maxReplicas: 0
  gpuResource: nvidia.com/gpu
  rdmaResource: ""
  networks: []
  hostNetwork: false
  runAsRoot: false
  startupSeconds: 7200
  resources:
    requests: {cpu: "4", memory: 16Gi}
  env: []
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

autoscaling:  # for pools with maxReplicas; it needs an adapter that serves baton_demand_workers as an external metric
  targetPercent: 70  # of a pool's capacity
  scaleDownSeconds: 300

disruptionBudget:
  enabled: true
  maxUnavailable: 1  # routers or whole workers, of each pool

networkPolicy:
  enabled: true
  clients: []  # NetworkPolicy peers that may call the API, Prometheus included; empty admits all
  nodeCidrs: []  # the addresses of nodes whose workers use hostNetwork

serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}
  tlsConfig: {}  # how Prometheus trusts tlsSecret

dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"  # what Grafana's sidecar looks for

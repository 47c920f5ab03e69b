# docs/how-to/kubernetes.md explains these. Each role also takes `env`, `volumes`, `volumeMounts`, `nodeSelector`,
# `tolerations`, `affinity`, `priorityClassName`, `podAnnotations` and `podLabels`.

# A role runs REGISTRY/regatta-TARGET:TAG, where TARGET is the Dockerfile's, such as redis, server or gpu-worker.
image:
  registry: ""
  tag: ""  # The default is the chart's appVersion.
  pullPolicy: IfNotPresent
  pullSecrets: []

# Any setting of docs/reference/settings.md, such as `model` or `max_num_seqs`, and `log_level`.
settings: {}

# A Secret of your own, with REGATTA_API_KEY and REGATTA_REDIS_URL, and with REDIS_PASSWORD if `redis.enabled`.
# Otherwise the chart makes one, and keeps it through upgrades.
existingSecret: ""

# A volume's `size` and `storageClass` cannot change after the installation. It outlives the release.
redis:
  enabled: true
  storage: {size: 32Gi, storageClass: ""}
  resources:
    requests: {cpu: "1", memory: 2Gi}

# The coordinator and the API share the version store and the archive, so they share a pod and its volume.
server:
  storage: {size: 200Gi, storageClass: ""}
  # A claim of checkpoints or templates, which this pod sees as /weights. Updates by path may read only that.
  weightsClaim: ""
  serviceType: ClusterIP
  coordinator:
    resources:
      requests: {cpu: 500m, memory: 2Gi}
  api:
    # The target `collective` receives weights over a trainer's process group. For NCCL, give it a GPU here too.
    collective: false
    resources:
      requests: {cpu: "1", memory: 2Gi}

worker:
  replicas: 1
  # Each worker then gets one GPU for each of its `settings.tensor_parallel_size` ranks.
  gpu: false
  gpuResource: nvidia.com/gpu
  sharedMemory: 8Gi
  resources:
    requests: {cpu: "1", memory: 4Gi}

flower:
  enabled: true
  resources:
    requests: {cpu: 100m, memory: 256Mi}

# This needs KEDA. It runs the larger of two numbers of workers: what the queue asks for, and what is at work.
autoscaling:
  enabled: false
  minReplicas: 1
  maxReplicas: 8
  queuedPerWorker: 64  # One worker for this many queued rollouts
  targetLoad: 0.8  # The share of a worker's slots or KV that should be in use
  scaleDownAfter: 900  # Seconds of lower demand before a worker goes. Make it longer than a training step.
  kedaNamespace: keda

# The fleet's pods admit each other, and pods of this namespace with the label `regatta-client: RELEASE`.
networkPolicy:
  enabled: true
  clients: []  # More peers, written as in a NetworkPolicy's `from`

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}

securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}

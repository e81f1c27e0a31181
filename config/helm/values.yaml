# Install in the namespace of the vLLM pods. docs/deploying.md has the steps.

# There is no published image: build the Dockerfile, and push it yourself.
image: registry.example/lbproxy:0.1.0
imagePullSecrets: []
replicas: 2

# Any of docs/settings.md, without LBPROXY_. Keys belong in the Secret. METRICS_PORT is 9464.
settings:
  BACKENDS: k8s://$(POD_NAMESPACE):8000?selector=app%3Dvllm
  LOG_FORMAT: json
# More variables, as in a pod's `env`: OTEL_EXPORTER_OTLP_ENDPOINT, for one.
env: []

# You make this Secret, and no pod starts without it. The entries under `files` must be in it, and
# are mounted and followed as they change. Any other, such as LBPROXY_BACKEND_API_KEY or
# LBPROXY_REDIS_URL, is a variable that is read at start, unless `settings` has it too.
secret:
  name: lbproxy
  files: [LBPROXY_API_KEYS, LBPROXY_ADMIN_KEY]

# Replicas need Valkey or Redis to share their load, working sets, limits and pauses. The chart runs
# a Valkey if there are several, unless `settings`, `env` or `secret.files` has LBPROXY_REDIS_URL.
valkey:
  enabled: true # Turn it off if your Secret has LBPROXY_REDIS_URL. That one is used either way.
  image: valkey/valkey:9.1-alpine
  # Helm keeps the password over upgrades, but `helm template` makes a new one each time. With false,
  # your Secret must have VALKEY_PASSWORD, and LBPROXY_REDIS_URL=redis://:PASSWORD@RELEASE-valkey.
  generatePassword: true
  resources:
    requests: { cpu: 100m, memory: 64Mi }
    limits: { memory: 256Mi }

# The text of the tenants file and of the models file, as from `--set-file tenants=tenants.toml`.
# An upgrade that changes the text restarts no pod.
tenants: ""
models: ""

# A Secret of type kubernetes.io/tls, to serve HTTPS. It is followed as it is renewed.
tlsSecret: ""

# How long open requests get when a pod is told to stop.
drainSeconds: 300

resources:
  requests: { cpu: 500m, memory: 256Mi }
  limits: { memory: 2Gi } # Request bodies may take 1.5 times LBPROXY_MAX_BUFFER_SIZE of it.
nodeSelector: {}
tolerations: []

# The kinds of source that the Role allows: k8s://namespace/service:port needs endpointslices, and
# k8s://namespace:port?selector= needs pods.
rbac:
  endpointslices: true
  pods: true

# For the Prometheus Operator, in place of the pods' prometheus.io annotations.
serviceMonitor:
  enabled: false
  labels: {}

# An example for KEDA: scales vLLM's Deployment on the requests that are open or waiting, or on the
# working set over the caches, whichever asks for more pods. It counts all of this release's
# backends, so give each fleet that scales a release of its own.
autoscaling:
  enabled: false
  deployment: vllm
  prometheus: http://prometheus.monitoring:9090
  requestsPerPod: 32
  workingSetRatio: 0.75
  min: 1
  max: 8

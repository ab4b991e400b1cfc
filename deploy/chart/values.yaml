# No image is published. Build one from deploy/Dockerfile.
image:
  repository: moorage
  # By default, the chart's appVersion.
  tag: ""
  # Such as sha256:..., in place of a tag.
  digest: ""
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

# The systems whose place Moorage takes, and those that it prepares jobs for: volcano, kai, yunikorn or kueue.
serve: []
delegate: []
# The config file of `moorage run`. A change rolls the pods. Helm may drop a null: for no time limit, write `never`.
config: {}
# Moorage places pods only on the nodes that match this, in kubectl's syntax.
nodePool: ""
logLevel: info

# One leads, and the others stand by.
replicas: 2
leaseDuration: 15s
# Each is a scheduler of its own for the nodes labelled moorage.dev/shard=NAME: {name, replicas, resources}.
shards: []

storage:
  # A claim for each replica, in a StatefulSet. Otherwise the log lasts while one replica has a copy of it.
  persistent: false
  storageClassName: ""
  # By default twice config.log.maxSize, and 1Gi more.
  size: ""

# One log for all replicas, in place of `storage`.
postgres:
  # An existing Secret, and its key that holds the URL.
  secretName: ""
  secretKey: url

webhook:
  enabled: true
  port: 9443
  # Count a pod as ready once its webhook is. Only for Kueue objects that are still stored as v1beta1.
  readyBeforeSync: false
  # What `moorage webhooks` prints, for plugins that the chart does not know. Give it with --set-file.
  configuration: ""

# Lets users ask questions through the API server, as `moorage explain` and `moorage dashboard` do.
# Standbys copy the leader's log over this port too.
api:
  enabled: true
  port: 8443
  # With serve: [kueue], registers Kueue's pending-workloads API. Delete Kueue's own APIServices first.
  kueueVisibility: false

crds:
  # Queue, Pool, Reservation and UsageRecord.
  moorage: true
  # For clusters that lack their own: volcano, kai, kueue or kjob.
  dialects: []

rbac:
  # ClusterRole rules for third-party plugins.
  extraRules: []
  # The ClusterRole moorage-submitter, which is bound to nobody.
  submitterRole: true
  # Submitters may give a Slurm job an account with that role, for sbatch inside it. Not on Kubernetes 1.29.
  jobAccounts: true

# For the Prometheus operator. `labels` are those by which your Prometheus selects.
serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}
# A PrometheusRule.
alerts:
  enabled: false
  labels: {}
# A ConfigMap, with the label that the sidecar of Grafana's chart looks for.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"

# How long a replica may take to replay its log before it is restarted.
startupSeconds: 900
resources:
  requests:
    cpu: "1"
    memory: 1Gi
# Such as OTEL_EXPORTER_OTLP_ENDPOINT, or libpq's PG* variables.
env: []
envFrom: []
volumes: []
volumeMounts: []
podLabels: {}
podAnnotations: {}
serviceAccountAnnotations: {}
# A null drops one of these, for a platform that assigns its own.
podSecurityContext:
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532

# Where Moorage's own pods run. Their scheduler cannot be Moorage.
schedulerName: default-scheduler
# An existing class. By default the chart makes one, of the highest priority outside the system's.
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
# By default, replicas prefer different nodes and zones.
topologySpreadConstraints: []

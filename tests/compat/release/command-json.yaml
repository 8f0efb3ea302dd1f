# Recorded from e0fbdc6. Do not edit.
check:
- name: plain
  namespace: default
  served_name: plain
  storage_uri: hf://owner/model:v2
  min_replicas: 1
  max_replicas: 1
  scale_metric: concurrency
  scale_target: 16
  adapters: []
  mounts: {}
  canary_percent: null
  key_sources: []
  warnings: <any>
- name: s3
  namespace: team
  served_name: llama
  storage_uri: s3://models/llama/
  min_replicas: 2
  max_replicas: 8
  scale_metric: concurrency
  scale_target: 5
  adapters: []
  mounts: {}
  canary_percent: 10
  key_sources: []
  warnings: <any>
- name: a-service-whose-name-is-so-long-that-its-children-get-a-hash
  namespace: default
  served_name: a-service-whose-name-is-so-long-that-its-children-get-a-hash
  storage_uri: s3:///llama
  min_replicas: 0
  max_replicas: 1
  scale_metric: rps
  scale_target: 3
  adapters: []
  mounts: {}
  canary_percent: null
  key_sources: []
  warnings: <any>
- name: keys
  namespace: default
  served_name: keys
  storage_uri: pvc://weights/llama
  min_replicas: 1
  max_replicas: 1
  scale_metric: concurrency
  scale_target: 16
  adapters: []
  mounts: {}
  canary_percent: null
  key_sources: [the manifest, the Secret keys]
  warnings: <any>
- name: adapters
  namespace: default
  served_name: adapters
  storage_uri: s3://models/llama
  min_replicas: 1
  max_replicas: 1
  scale_metric: concurrency
  scale_target: 16
  adapters: [sql, support]
  mounts: {/mnt/models/sql: 's3://models/adapters/sql', /mnt/adapters/0: 's3://models/adapters/support'}
  canary_percent: null
  key_sources: []
  warnings: <any>
- name: custom
  namespace: default
  served_name: custom
  storage_uri: s3://models/llama
  min_replicas: 1
  max_replicas: 1
  scale_metric: concurrency
  scale_target: 16
  adapters: []
  mounts: {}
  canary_percent: null
  key_sources: []
  warnings: <any>
- name: runtime
  namespace: default
  served_name: runtime
  storage_uri: s3://models/llama
  min_replicas: 1
  max_replicas: 1
  scale_metric: concurrency
  scale_target: 16
  adapters: []
  mounts: {}
  canary_percent: null
  key_sources: []
  warnings: <any>
- name: multi-node
  namespace: default
  served_name: multi-node
  storage_uri: s3://models/llama-405b
  min_replicas: 1
  max_replicas: 1
  scale_metric: concurrency
  scale_target: 16
  adapters: []
  mounts: {}
  canary_percent: null
  key_sources: []
  warnings: <any>
- name: tpu
  namespace: default
  served_name: tpu
  storage_uri: s3://models/llama
  min_replicas: 1
  max_replicas: 1
  scale_metric: concurrency
  scale_target: 16
  adapters: []
  mounts: {}
  canary_percent: null
  key_sources: []
  warnings: <any>
check, of jobs:
- {name: jax, namespace: default, kind: TrainJob, ranks: 2, gpus: 4, warnings: <any>}
- {name: mpi-v1, namespace: default, kind: MPIJob, ranks: 2, gpus: 0, warnings: <any>}
- {name: mpi-v2beta1, namespace: default, kind: MPIJob, ranks: 2, gpus: 0, warnings: <any>}
- {name: pytorch, namespace: default, kind: PyTorchJob, ranks: 2, gpus: 2, warnings: <any>}
- {name: ray, namespace: default, kind: TrainJob, ranks: 2, gpus: 4, warnings: <any>}
- {name: torch, namespace: default, kind: TrainJob, ranks: 2, gpus: 4, warnings: <any>}
simulate:
  label: <string>
  requests: <number>
  failed: <number>
  failures: {}
  slo_attainment: <number>
  slo_met: <boolean>
  ttft_s: {p50: <number>, p90: <number>, p99: <number>}
  tpot_s: {p50: <number>, p90: <number>, p99: <number>}
  e2e_s: {p50: <number>, p90: <number>, p99: <number>}
  requests_per_s: <number>
  output_tokens_per_s: <number>
  goodput_per_s: <number>
  duration_s: <number>
  generator_behind: <boolean>
  interrupted: <boolean>
  replica_seconds: <number>
  peak_replicas: <number>
  time_to_react_s: <any>
  overshoot: <number>
simulate, of several:
- label: <string>
  requests: <number>
  failed: <number>
  failures: {}
  slo_attainment: <number>
  slo_met: <boolean>
  ttft_s: {p50: <number>, p90: <number>, p99: <number>}
  tpot_s: {p50: <number>, p90: <number>, p99: <number>}
  e2e_s: {p50: <number>, p90: <number>, p99: <number>}
  requests_per_s: <number>
  output_tokens_per_s: <number>
  goodput_per_s: <number>
  duration_s: <number>
  generator_behind: <boolean>
  interrupted: <boolean>
  replica_seconds: <number>
  peak_replicas: <number>
  time_to_react_s: <any>
  overshoot: <number>
plan:
  best: {min_replicas: <number>, max_replicas: <number>, scale_target: <number>, replica_seconds: <number>, slo_attainment: <number>}
  fixed: {min_replicas: <number>, max_replicas: <number>, scale_target: <number>, replica_seconds: <number>, slo_attainment: <number>}
  curve:
  - {min_replicas: <number>, max_replicas: <number>, scale_target: <number>, replica_seconds: <number>, slo_attainment: <number>}

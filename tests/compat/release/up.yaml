# Recorded from e0fbdc6. Do not edit.
commands:
  load:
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
  load --sweep:
    scale_target: <number>
    profile: {version: <number>, start_s: <number>, step_s: <number>, step_per_sequence_s: <number>, prompt_token_s: <number>, prompt_tokens_per_step: <number>, max_sequences: <number>,
      memory_tokens: <number>, context_tokens: <number>}
    profile_error: <number>
    levels:
    - {concurrency: <number>, attainment: <number>, first_token_s: <number>, per_token_s: <number>, prompt_tokens: <number>, output_tokens: <number>}
  status:
  - name: <string>
    namespace: <string>
    served_name: <string>
    scale_metric: <string>
    scale_target: <number>
    min_replicas: <number>
    max_replicas: <number>
    ready: <number>
    starting: <number>
    draining: <number>
    desired: <number>
    running: <number>
    queued: <number>
    reason: <string>
    problem: <string>
    keys: <number>
    latest_revision: <string>
    rolled_out_revision: <string>
    traffic:
    - {revision: <string>, percent: <number>}
    notes: []
    replicas:
    - id: <string>
      revision: <string>
      url: <string>
      phase: <string>
      engine: <string>
      served_name: <string>
      adapters: []
      pulled_bytes: <number>
      total_bytes: <number>
      weights_digest: <string>
      chat: <boolean>
      capacity: <number>
      running: <number>
      stalled: <boolean>
      cause: <string>
routes:
  GET /: {status: 200, media: text/html}
  GET /health:
    status: 200
    media: application/json
    body: {live: <boolean>}
  GET /ready:
    status: 200
    media: application/json
    body: {ready: <boolean>}
  GET /status:
    status: 200
    media: application/json
    body:
    - name: <string>
      namespace: <string>
      served_name: <string>
      scale_metric: <string>
      scale_target: <number>
      min_replicas: <number>
      max_replicas: <number>
      ready: <number>
      starting: <number>
      draining: <number>
      desired: <number>
      running: <number>
      queued: <number>
      reason: <string>
      problem: <string>
      keys: <number>
      latest_revision: <string>
      rolled_out_revision: <string>
      traffic:
      - {revision: <string>, percent: <number>}
      notes: []
      replicas:
      - id: <string>
        revision: <string>
        url: <string>
        phase: <string>
        engine: <string>
        served_name: <string>
        adapters: []
        pulled_bytes: <number>
        total_bytes: <number>
        weights_digest: <string>
        chat: <boolean>
        capacity: <number>
        running: <number>
        stalled: <boolean>
        cause: <string>
  GET /logs:
    status: 200
    media: application/json
    body: {folder: <string>}
  GET /routes:
    status: 401
    media: application/json
    body: {detail: <string>}
history:
  times_s: [<number>]
  series: {load: <any>, capacity: <any>, ready: <any>, paid: <any>, desired: <any>, waiting: <any>, first_token_p50_s: <any>, first_token_p95_s: <any>}
  decisions:
  - {time_s: <any>, from: <any>, to: <any>, reason: <any>}
  since_s: <number>
  replica_hours: <number>
  fixed_replica_hours: <number>
route table:
  shape:
    version: <string>
    routes:
    - namespace: <string>
      name: <string>
      served_name: <string>
      host: <string>
      owns_bare_name: <boolean>
      token: <string>
      timeout_s: <number>
      target: <number>
      hard_limit: <any>
      endpoints:
      - {id: <string>, url: <string>, revision: <string>, capacity: <number>, weights_digest: <string>}
      starting: <number>
      failure: <string>
      revisions: [<string>]
      keys:
      - {digest: <string>, priority: <string>}
      canary_revision: <string>
      canary_percent: <number>
      by_prefix: <boolean>
      cache_per_key: <boolean>
      adapters: []
      claims_adapter_names: <boolean>
  keys:
  - {digest: f77894fdfa58e447c57e077eaa9708e8e009c84dc6aba2db80461275e9b85be7, priority: normal}
  the token is the HMAC of the service's name: true
metrics:
  headrace_autoscaler_leader:
    type: gauge
    labels: []
  headrace_autoscaler_desired_replicas:
    type: gauge
    labels: [namespace, service]
  headrace_autoscaler_min_replicas:
    type: gauge
    labels: [namespace, service]
  headrace_autoscaler_max_replicas:
    type: gauge
    labels: [namespace, service]
  headrace_autoscaler_scale_target:
    type: gauge
    labels: [namespace, service]
  headrace_autoscaler_starting_seconds:
    type: gauge
    labels: [namespace, service]
  headrace_autoscaler_problem:
    type: gauge
    labels: [namespace, service]
  headrace_autoscaler_replicas:
    type: gauge
    labels: [namespace, service, state]
    state: [ready, starting, draining]
  headrace_autoscaler_replica_seconds_total:
    type: counter
    labels: [namespace, service]
log: {time: <string>, level: <string>, logger: <string>, message: <string>}
load records:
  run: {type: <string>, version: <number>, label: <string>, duration_s: <number>, target: <number>, interrupted: <boolean>, prefix_hit_rate: <any>}
  request: {type: <string>, at_s: <number>, prompt_tokens: <number>, output_tokens: <number>, first_token_s: <number>, total_s: <number>, failure: <string>, lag_s: <number>}
  sample: {type: <string>, at_s: <number>, ready: <number>, replicas: <number>, desired: <number>, running: <number>, queued: <number>, reason: <string>}

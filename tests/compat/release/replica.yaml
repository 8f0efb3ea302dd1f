# Recorded from e0fbdc6. Do not edit.
routes:
  GET /health:
    status: 200
    media: application/json
    body: {live: <boolean>}
  GET /ready:
    status: 200
    media: application/json
    body: {ready: <boolean>}
  GET /v2/health/live:
    status: 200
    media: application/json
    body: {live: <boolean>}
  GET /v2/health/ready:
    status: 200
    media: application/json
    body: {ready: <boolean>}
  GET /v1/models:
    status: 200
    media: application/json
    body:
      object: <string>
      data:
      - {id: <string>, object: <string>, created: <number>, owned_by: <string>}
  GET /v1/models/demo:
    status: 200
    media: application/json
    body: {id: <string>, object: <string>, created: <number>, owned_by: <string>, name: <string>, ready: <boolean>}
  POST /v1/completions:
    status: 200
    media: application/json
    headers: [x-request-id]
    body:
      id: <string>
      object: <string>
      created: <number>
      model: <string>
      system_fingerprint: <string>
      choices:
      - {index: <number>, logprobs: <any>, finish_reason: <string>, text: <string>}
      usage: {prompt_tokens: <number>, completion_tokens: <number>, total_tokens: <number>}
  POST /v1/chat/completions:
    status: 200
    media: application/json
    headers: [x-request-id]
    body:
      id: <string>
      object: <string>
      created: <number>
      model: <string>
      system_fingerprint: <string>
      choices:
      - index: <number>
        logprobs: <any>
        finish_reason: <string>
        message: {role: <string>, content: <string>}
      usage: {prompt_tokens: <number>, completion_tokens: <number>, total_tokens: <number>}
  POST /v1/embeddings:
    status: 400
    media: application/json
    headers: [x-request-id]
    body:
      error: {message: <string>, type: <string>, param: <string>, code: <string>}
  POST /v1/responses:
    status: 400
    media: application/json
    headers: [x-request-id]
    body:
      error: {message: <string>, type: <string>, param: <string>, code: <string>}
  POST /v1/rerank:
    status: 400
    media: application/json
    headers: [x-request-id]
    body:
      error: {message: <string>, type: <string>, param: <string>, code: <string>}
  POST /v1/score:
    status: 400
    media: application/json
    headers: [x-request-id]
    body:
      error: {message: <string>, type: <string>, param: <string>, code: <string>}
  GET /openai/v1/models:
    status: 200
    media: application/json
    body:
      object: <string>
      data:
      - {id: <string>, object: <string>, created: <number>, owned_by: <string>}
  GET /openai/v1/models/demo:
    status: 200
    media: application/json
    body: {id: <string>, object: <string>, created: <number>, owned_by: <string>, name: <string>, ready: <boolean>}
  POST /openai/v1/completions:
    status: 200
    media: application/json
    headers: [x-request-id]
    body:
      id: <string>
      object: <string>
      created: <number>
      model: <string>
      system_fingerprint: <string>
      choices:
      - {index: <number>, logprobs: <any>, finish_reason: <string>, text: <string>}
      usage: {prompt_tokens: <number>, completion_tokens: <number>, total_tokens: <number>}
  POST /openai/v1/chat/completions:
    status: 200
    media: application/json
    headers: [x-request-id]
    body:
      id: <string>
      object: <string>
      created: <number>
      model: <string>
      system_fingerprint: <string>
      choices:
      - index: <number>
        logprobs: <any>
        finish_reason: <string>
        message: {role: <string>, content: <string>}
      usage: {prompt_tokens: <number>, completion_tokens: <number>, total_tokens: <number>}
  POST /openai/v1/embeddings:
    status: 400
    media: application/json
    headers: [x-request-id]
    body:
      error: {message: <string>, type: <string>, param: <string>, code: <string>}
  POST /openai/v1/responses:
    status: 400
    media: application/json
    headers: [x-request-id]
    body:
      error: {message: <string>, type: <string>, param: <string>, code: <string>}
  POST /openai/v1/rerank:
    status: 400
    media: application/json
    headers: [x-request-id]
    body:
      error: {message: <string>, type: <string>, param: <string>, code: <string>}
  POST /openai/v1/score:
    status: 400
    media: application/json
    headers: [x-request-id]
    body:
      error: {message: <string>, type: <string>, param: <string>, code: <string>}
  POST /v1/chat/completions, streamed:
    status: 200
    media: text/event-stream
    headers: [x-request-id]
    first event:
      id: <string>
      object: <string>
      created: <number>
      model: <string>
      system_fingerprint: <string>
      choices:
      - index: <number>
        logprobs: <any>
        finish_reason: <any>
        delta: {role: <string>, content: <string>}
      usage: <any>
    last event:
      id: <string>
      object: <string>
      created: <number>
      model: <string>
      system_fingerprint: <string>
      choices: []
      usage: {prompt_tokens: <number>, completion_tokens: <number>, total_tokens: <number>}
  POST /v1/chat/completions, without credentials:
    status: 401
    media: application/json
    headers: [x-request-id, x-headrace-refused]
    body:
      error: {message: <string>, type: <string>, param: <any>, code: <any>}
  POST /v1/chat/completions, for an unknown model:
    status: 404
    media: application/json
    headers: [x-request-id]
    body:
      error: {message: <string>, type: <string>, param: <string>, code: <string>}
  GET /:
    status: 200
    media: application/json
    body: {live: <boolean>}
  GET /pulled:
    status: 200
    media: application/json
    body: {pulled: <boolean>}
  GET /status:
    status: 200
    media: application/json
    body:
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
      notes: []
  GET /v2/models/demo/ready:
    status: 200
    media: application/json
    body: {id: <string>, object: <string>, created: <number>, owned_by: <string>, name: <string>, ready: <boolean>}
metrics:
  headrace_replica_running:
    type: gauge
    labels: []
  headrace_replica_waiting:
    type: gauge
    labels: []
  headrace_replica_refusals_total:
    type: counter
    labels: []
  headrace_replica_phase:
    type: gauge
    labels: [phase]
    phase: [pending, pulling, loading, ready, draining, failed]
  headrace_replica_startup_seconds:
    type: gauge
    labels: [phase]
    phase: [loading]
  headrace_replica_prompt_tokens_total:
    type: counter
    labels: []
  headrace_replica_generated_tokens_total:
    type: counter
    labels: []
  headrace_replica_time_to_first_token_seconds_bucket:
    type: histogram
    labels: [le]
  headrace_replica_time_to_first_token_seconds_count:
    type: histogram
    labels: []
  headrace_replica_time_to_first_token_seconds_sum:
    type: histogram
    labels: []
  headrace_replica_time_per_token_seconds_bucket:
    type: histogram
    labels: [le]
  headrace_replica_time_per_token_seconds_count:
    type: histogram
    labels: []
  headrace_replica_time_per_token_seconds_sum:
    type: histogram
    labels: []
resumption:
  begin:
    after: '0'
    text: ' grain'
    token_ids: [11]
  continue:
    after: '1'
    text: ' to water'
    token_ids: [5, 0]
log: {time: <string>, level: <string>, logger: <string>, message: <string>, request_id: <string>, path: <string>, status: <number>, seconds: <number>}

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
    headers: [x-request-id]
    body:
      error: {message: <string>, type: <string>, param: <any>, code: <string>}
  POST /v1/chat/completions, for an unknown model:
    status: 404
    media: application/json
    headers: [x-request-id]
    body:
      error: {message: <string>, type: <string>, param: <string>, code: <string>}
metrics:
  headrace_gateway_uptime_seconds:
    type: gauge
    labels: [boot_id]
  headrace_gateway_arrivals_total:
    type: counter
    labels: [namespace, service]
  headrace_gateway_refusals_total:
    type: counter
    labels: [namespace, service]
  headrace_gateway_completions_total:
    type: counter
    labels: [namespace, service]
  headrace_gateway_service_seconds_total:
    type: counter
    labels: [namespace, service]
  headrace_gateway_running_seconds_total:
    type: counter
    labels: [namespace, service]
  headrace_gateway_waiting_seconds_total:
    type: counter
    labels: [namespace, service]
  headrace_gateway_running:
    type: gauge
    labels: [namespace, service]
  headrace_gateway_waiting:
    type: gauge
    labels: [namespace, service]
  headrace_gateway_canary_arrivals_total:
    type: counter
    labels: [namespace, service]
  headrace_gateway_canary_refusals_total:
    type: counter
    labels: [namespace, service]
  headrace_gateway_canary_completions_total:
    type: counter
    labels: [namespace, service]
  headrace_gateway_canary_service_seconds_total:
    type: counter
    labels: [namespace, service]
  headrace_gateway_canary_running_seconds_total:
    type: counter
    labels: [namespace, service]
  headrace_gateway_canary_waiting_seconds_total:
    type: counter
    labels: [namespace, service]
  headrace_gateway_canary_running:
    type: gauge
    labels: [namespace, service]
  headrace_gateway_canary_waiting:
    type: gauge
    labels: [namespace, service]
  headrace_gateway_responses_total:
    type: counter
    labels: [code, namespace, service]
  headrace_gateway_retries_total:
    type: counter
    labels: [kind, namespace, service]
    kind: [failover, resume]
  headrace_gateway_time_to_first_token_seconds_bucket:
    type: histogram
    labels: [le, namespace, service]
  headrace_gateway_time_to_first_token_seconds_count:
    type: histogram
    labels: [namespace, service]
  headrace_gateway_time_to_first_token_seconds_sum:
    type: histogram
    labels: [namespace, service]
load for the autoscaler: {headrace_gateway_uptime_seconds: 'headrace_gateway_uptime_seconds{boot_id="ID"} N', headrace_gateway_arrivals_total: 'headrace_gateway_arrivals_total{namespace="default",service="demo"}
    N', headrace_gateway_refusals_total: 'headrace_gateway_refusals_total{namespace="default",service="demo"} N', headrace_gateway_completions_total: 'headrace_gateway_completions_total{namespace="default",service="demo"}
    N', headrace_gateway_service_seconds_total: 'headrace_gateway_service_seconds_total{namespace="default",service="demo"} N', headrace_gateway_running_seconds_total: 'headrace_gateway_running_seconds_total{namespace="default",service="demo"}
    N', headrace_gateway_waiting_seconds_total: 'headrace_gateway_waiting_seconds_total{namespace="default",service="demo"} N', headrace_gateway_running: 'headrace_gateway_running{namespace="default",service="demo"}
    N', headrace_gateway_waiting: 'headrace_gateway_waiting{namespace="default",service="demo"} N', headrace_gateway_canary_arrivals_total: 'headrace_gateway_canary_arrivals_total{namespace="default",service="demo"}
    N', headrace_gateway_canary_refusals_total: 'headrace_gateway_canary_refusals_total{namespace="default",service="demo"} N', headrace_gateway_canary_completions_total: 'headrace_gateway_canary_completions_total{namespace="default",service="demo"}
    N', headrace_gateway_canary_service_seconds_total: 'headrace_gateway_canary_service_seconds_total{namespace="default",service="demo"} N', headrace_gateway_canary_running_seconds_total: 'headrace_gateway_canary_running_seconds_total{namespace="default",service="demo"}
    N', headrace_gateway_canary_waiting_seconds_total: 'headrace_gateway_canary_waiting_seconds_total{namespace="default",service="demo"} N', headrace_gateway_canary_running: 'headrace_gateway_canary_running{namespace="default",service="demo"}
    N', headrace_gateway_canary_waiting: 'headrace_gateway_canary_waiting{namespace="default",service="demo"} N'}
first tokens:
  default/demo: [<number>]
log: {time: <string>, level: <string>, logger: <string>, message: <string>, request_id: <string>, path: <string>, status: <number>, seconds: <number>, service: <string>,
  replica: <string>}

# Recorded from e0fbdc6. Do not edit.
- label: demo
  requests: 21
  failed: 0
  failures: {}
  slo_attainment: 1.0
  slo_met: true
  ttft_s: {p50: 0.011699, p90: 0.015867, p99: 0.022047}
  tpot_s: {p50: 0.005408, p90: 0.005829, p99: 0.006056}
  e2e_s: {p50: 0.049694, p90: 0.054032, p99: 0.059379}
  requests_per_s: 38.408917
  output_tokens_per_s: 307.271333
  goodput_per_s: 38.408917
  duration_s: 0.546748
  generator_behind: false
  interrupted: false
  replica_seconds: 0.500421
  peak_replicas: 1
  time_to_react_s: null
  overshoot: 1.0
- label: headrace
  requests: 4
  failed: 0
  failures: {}
  slo_attainment: 1.0
  slo_met: true
  ttft_s: {p50: 0.0308, p90: 0.03147, p99: 0.03147}
  tpot_s: {p50: 0.0052, p90: 0.005561, p99: 0.005561}
  e2e_s: {p50: 0.6912, p90: 0.737, p99: 0.737}
  requests_per_s: 1.0
  output_tokens_per_s: 128.0
  goodput_per_s: 1.0
  duration_s: 4.0
  generator_behind: false
  interrupted: false
  replica_seconds: 4.0
  peak_replicas: 1
  time_to_react_s: null
  overshoot: 1.0

# Recorded from e0fbdc6. Do not edit.
succeeds:
  status:
    name: succeeds
    namespace: default
    kind: TrainJob
    phase: Succeeded
    ranks: 1
    retries: 0
    exit_code: 0
    message: <any>
    last_lines: []
  logs: ['[node-0] rank 0 of 1']
fails:
  status:
    name: fails
    namespace: default
    kind: TrainJob
    phase: Failed
    ranks: 1
    retries: 0
    exit_code: 3
    message: <any>
    last_lines: [rank 0 of 1]
  logs: ['[node-0] rank 0 of 1']

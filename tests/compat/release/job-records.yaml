# Recorded from e0fbdc6. Do not edit.
stored:
- apiVersion: v1
  kind: ConfigMap
  metadata:
    name: suspended-record
    labels: {headrace.dev/job-record: 'true', headrace.dev/job: suspended}
    namespace: default
  data: {record.json: '{"version": 1, "kind": "PyTorchJob", "roles": [["master-0", "lead", "ExitCode"], ["worker-0", "peer", "ExitCode"]], "policy": {"max_retries":
      5, "deadline_s": 3600, "keep_s": 600, "clean": "Running", "node_wait_s": 60}, "state": {"phase": "Suspended", "message": "it is held; `headrace job resume`
      starts it", "attempt": 0, "retries": 0, "held": true, "began_s": null, "resume_s": 0.0, "ended_s": null, "exit_code": null, "failed_rank": "", "last_lines":
      []}}'}
- apiVersion: v1
  kind: ConfigMap
  metadata:
    name: restarting-record
    labels: {headrace.dev/job-record: 'true', headrace.dev/job: restarting}
    namespace: default
  data: {record.json: '{"version": 1, "kind": "PyTorchJob", "roles": [["master-0", "lead", "ExitCode"], ["worker-0", "peer", "ExitCode"]], "policy": {"max_retries":
      5, "deadline_s": 3600, "keep_s": 600, "clean": "Running", "node_wait_s": 60}, "state": {"phase": "Restarting", "message": "worker-0 exited with 137", "attempt":
      3, "retries": 2, "held": false, "began_s": 1.5, "resume_s": 4000000000.0, "ended_s": null, "exit_code": null, "failed_rank": "worker-0", "last_lines": ["a",
      "b"]}}'}
- apiVersion: v1
  kind: ConfigMap
  metadata:
    name: failed-record
    labels: {headrace.dev/job-record: 'true', headrace.dev/job: failed}
    namespace: default
  data: {record.json: '{"version": 1, "kind": "PyTorchJob", "roles": [["master-0", "lead", "ExitCode"], ["worker-0", "peer", "ExitCode"]], "policy": {"max_retries":
      5, "deadline_s": 3600, "keep_s": 600, "clean": "Running", "node_wait_s": 60}, "state": {"phase": "Failed", "message": "worker-0 exited with 3", "attempt": 3,
      "retries": 2, "held": false, "began_s": 1.5, "resume_s": 0, "ended_s": 9.5, "exit_code": 3, "failed_rank": "worker-0", "last_lines": ["a", "b"]}}'}
- apiVersion: v1
  kind: ConfigMap
  metadata:
    name: succeeded-record
    labels: {headrace.dev/job-record: 'true', headrace.dev/job: succeeded}
    namespace: default
  data: {record.json: '{"version": 1, "kind": "PyTorchJob", "roles": [["master-0", "lead", "ExitCode"], ["worker-0", "peer", "ExitCode"]], "policy": {"max_retries":
      5, "deadline_s": 3600, "keep_s": 600, "clean": "Running", "node_wait_s": 60}, "state": {"phase": "Succeeded", "message": "", "attempt": 0, "retries": 0, "held":
      false, "began_s": 1.5, "resume_s": 0, "ended_s": 9.5, "exit_code": 0, "failed_rank": "", "last_lines": []}}'}
read:
  job status:
  - name: suspended
    namespace: default
    kind: PyTorchJob
    phase: Suspended
    ranks: 2
    retries: 0
    exit_code: null
    message: it is held; `headrace job resume` starts it
    last_lines: []
  - name: restarting
    namespace: default
    kind: PyTorchJob
    phase: Restarting
    ranks: 2
    retries: 2
    exit_code: null
    message: worker-0 exited with 137
    last_lines: [a, b]
  - name: failed
    namespace: default
    kind: PyTorchJob
    phase: Failed
    ranks: 2
    retries: 2
    exit_code: 3
    message: worker-0 exited with 3
    last_lines: [a, b]
  - name: succeeded
    namespace: default
    kind: PyTorchJob
    phase: Succeeded
    ranks: 2
    retries: 0
    exit_code: 0
    message: ''
    last_lines: []
  after job suspend:
    version: 1
    kind: PyTorchJob
    roles:
    - [master-0, lead, ExitCode]
    - [worker-0, peer, ExitCode]
    policy: {max_retries: 5, deadline_s: 3600, keep_s: 600, clean: Running, node_wait_s: 60}
    state:
      phase: Suspended
      message: <any>
      attempt: 3
      retries: 2
      held: true
      began_s: null
      resume_s: 4000000000.0
      ended_s: null
      exit_code: null
      failed_rank: worker-0
      last_lines: [a, b]

# Recorded from e0fbdc6. Do not edit.
__all__: [BadInput, HeadraceError, JobClient, JobStatus]
JobClient:
  __init__:
    self: {place: 0}
    local: {default: 'False'}
    namespace: {default: None}
    context: {default: None}
  delete:
    self: {place: 0}
    name: {place: 1}
  logs:
    self: {place: 0}
    name: {place: 1}
  status:
    self: {place: 0}
    name: {place: 1}
  submit:
    self: {place: 0}
    function: {place: 1}
    args: {default: ()}
    kwargs: {default: None}
    nodes: {default: None}
    resources: {default: None}
    runtime: {default: '''torch-distributed'''}
    processes_per_node: {default: None}
    image: {default: None}
    env: {default: None}
    pod: {default: None}
    annotations: {default: None}
    name: {default: None}
  wait:
    self: {place: 0}
    name: {place: 1}
    timeout_s: {place: 2, default: None}
JobStatus:
  name: {place: 0}
  namespace: {place: 1}
  kind: {place: 2}
  phase: {place: 3}
  ranks: {place: 4}
  retries: {place: 5}
  exit_code: {place: 6}
  message: {place: 7}
  last_lines: {place: 8}
HeadraceError: [HeadraceError, Exception, BaseException, object]
BadInput: [BadInput, HeadraceError, Exception, BaseException, object]

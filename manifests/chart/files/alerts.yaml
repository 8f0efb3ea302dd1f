# The alerts on services fire on the conditions of their health, which the dashboard and `headrace status` show too.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: headrace
spec:
  groups:
    - name: headrace
      rules:
        - alert: HeadraceErrors
          expr: max by (namespace, service) (headrace_autoscaler_condition{kind="errors"})
          for: 6m
          labels: {severity: critical}
          annotations:
            summary: "Over 2% of the requests to {{ $labels.namespace }}/{{ $labels.service }} fail"
            description: "`headrace status` says how they fail, and the gateways' logs have each one."
        - alert: HeadraceServiceHasProblem
          expr: max by (namespace, service) (headrace_autoscaler_condition{kind=~"problem|keys|not_applied"})
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.namespace }}/{{ $labels.service }} cannot run as its manifest asks"
            description: "`headrace status` has the cause, such as a revision that fails to load or an edit that was refused."
        - alert: HeadraceReplicaStalled
          expr: max by (namespace, service) (headrace_autoscaler_condition{kind="stalled"})
          for: 1m
          labels: {severity: warning}
          annotations:
            summary: "A replica of {{ $labels.namespace }}/{{ $labels.service }} makes no progress"
            description: "`headrace status` names it, and `headrace logs` has its output."
        - alert: HeadraceReplicasCrashing
          expr: max by (namespace, service) (headrace_autoscaler_condition{kind="crashes"})
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "The replicas of {{ $labels.namespace }}/{{ $labels.service }} keep crashing"
            description: "`headrace logs --previous` has the last one's output."
        - alert: HeadraceReplicaStuckStarting
          expr: max by (namespace, service) (headrace_autoscaler_condition{kind="slow_start"})
          for: 1m
          labels: {severity: warning}
          annotations:
            summary: "A replica of {{ $labels.namespace }}/{{ $labels.service }} has been starting for 15 minutes"
            description: "`headrace status` says what it waits for."
        - alert: HeadraceAtMaximumAndQueueing
          expr: max by (namespace, service) (headrace_autoscaler_condition{kind="queue_at_maximum"})
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.namespace }}/{{ $labels.service }} has all its replicas, and requests wait"
            description: "Raise maxReplicas, or send less."
        - alert: HeadraceWaitingForGPUs
          expr: max by (namespace, service) (headrace_autoscaler_condition{kind="waiting_for_gpus"})
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.namespace }}/{{ $labels.service }} has been waiting for GPUs for 10 minutes"
            description: "`headrace status` says who holds them. Add GPUs, or give it a higher priority."
        - alert: HeadraceObjectiveMissed
          expr: max by (namespace, service) (headrace_autoscaler_condition{kind=~"objective_missed|objective_unreachable"})
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.namespace }}/{{ $labels.service }} misses its latency objective"
            description: "`headrace status` says by how much, and whether more replicas could meet it."
        - alert: HeadraceCanaryRolledBack
          expr: max by (namespace, service) (headrace_autoscaler_condition{kind="canary_stopped"})
          for: 1m
          labels: {severity: warning}
          annotations:
            summary: "The canary of {{ $labels.namespace }}/{{ $labels.service }} was rolled back"
            description: "`headrace status` says why. The stable revision serves until the next edit."
        - alert: HeadraceManifestRefused
          expr: max(headrace_autoscaler_refused_manifests) > 0
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "A new service's manifest is refused, so it does not run"
            description: "`headrace status` names it, with the cause."
        - alert: HeadracePoolFull
          expr: sum(headrace_autoscaler_pool_gpus{use=~"free|kept|jobs"}) == 0 and sum(headrace_autoscaler_pool_gpus) > 0
          for: 30m
          labels: {severity: info}
          annotations:
            summary: "No GPU is free, or held by anything that would make way"
            description: "The next replica that a service needs will wait, or take another's GPUs."
        - alert: HeadraceTeamAtLimit
          expr: sum by (namespace, key, limit) (rate(headrace_gateway_rate_limited_total[5m])) > 0
          for: 15m
          labels: {severity: info}
          annotations:
            summary: "The keys named {{ $labels.key }} in {{ $labels.namespace }} keep passing their {{ $labels.limit }} limit"
            description: "`headrace usage` shows what they have used."
        - alert: HeadraceGatewaysSilent
          expr: max(headrace_autoscaler_gateways_silent) > 0
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: No gateway answers the autoscaler
            description: Either no request is served, or services are not scaled by their load.
        - alert: HeadraceNoLeader
          expr: absent(headrace_autoscaler_leader == 1)
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: No Headrace autoscaler is leading
            description: Requests are served, but nothing scales or rolls out.

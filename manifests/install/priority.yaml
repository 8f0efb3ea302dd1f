apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: headrace-training
  labels: {app.kubernetes.io/part-of: headrace}
description: Training jobs, which give way to services and preempt nothing.
# Below a pod with no class, and above -10, under which a node autoscaler adds no node for a pod.
value: -5
preemptionPolicy: Never

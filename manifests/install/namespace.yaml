apiVersion: v1
kind: Namespace
metadata:
  name: headrace-system
  labels:
    app.kubernetes.io/part-of: headrace
    pod-security.kubernetes.io/enforce: restricted

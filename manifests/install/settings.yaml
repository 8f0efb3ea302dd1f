apiVersion: v1
kind: ConfigMap
metadata:
  name: headrace-settings
  namespace: headrace-system
  labels: {app.kubernetes.io/part-of: headrace}
data:
  # docs/kubernetes.md lists every setting.
  settings.yaml: |
    version: 1
    image: headrace:0.2.0
    cpuImage: headrace-cpu:0.2.0
    vllmImage: headrace-vllm:0.2.0

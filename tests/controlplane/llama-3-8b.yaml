apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: llama-3-8b
spec:
  predictor:
    minReplicas: 2
    maxReplicas: 8
    scaleTarget: 5
    model:
      modelFormat: {name: pytorch}
      storageUri: s3://my-bucket/models/llama-3-8b/
      resources:
        limits: &size {nvidia.com/gpu: 1, memory: 20Gi}
        requests: *size

apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: demo
  annotations: {headrace.dev/engine: synthetic}
spec:
  predictor:
    model:
      storageUri: s3://models/demo
      args: [--api-key=sk-demo, '--profile={"step_s": 0.005}']

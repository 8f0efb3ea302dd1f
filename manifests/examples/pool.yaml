# Six models for two pretend GPUs: headrace up manifests/examples/pool.yaml --gpus 2
# Each would keep an idle replica for half an hour, and gives it up when another needs the GPU.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata: {name: interactive}
value: 1000
---
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: chat
  annotations:
    headrace.dev/engine: synthetic
    autoscaling.knative.dev/scale-to-zero-pod-retention-period: 30m
spec:
  predictor:
    priorityClassName: interactive
    minReplicas: 0
    maxReplicas: 2
    scaleTarget: 8
    model:
      modelFormat: {name: huggingface}
      storageUri: s3://models/chat
      resources: {limits: {nvidia.com/gpu: 1}}
---
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: code
  annotations:
    headrace.dev/engine: synthetic
    autoscaling.knative.dev/scale-to-zero-pod-retention-period: 30m
spec:
  predictor:
    minReplicas: 0
    maxReplicas: 2
    scaleTarget: 8
    model:
      modelFormat: {name: huggingface}
      storageUri: s3://models/code
      resources: {limits: {nvidia.com/gpu: 1}}
---
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: search
  annotations:
    headrace.dev/engine: synthetic
    autoscaling.knative.dev/scale-to-zero-pod-retention-period: 30m
spec:
  predictor:
    minReplicas: 0
    maxReplicas: 2
    scaleTarget: 8
    model:
      modelFormat: {name: huggingface}
      storageUri: s3://models/search
      resources: {limits: {nvidia.com/gpu: 1}}
---
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: summarize
  annotations:
    headrace.dev/engine: synthetic
    autoscaling.knative.dev/scale-to-zero-pod-retention-period: 30m
spec:
  predictor:
    minReplicas: 0
    maxReplicas: 2
    scaleTarget: 8
    model:
      modelFormat: {name: huggingface}
      storageUri: s3://models/summarize
      resources: {limits: {nvidia.com/gpu: 1}}
---
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: translate
  annotations:
    headrace.dev/engine: synthetic
    autoscaling.knative.dev/scale-to-zero-pod-retention-period: 30m
spec:
  predictor:
    minReplicas: 0
    maxReplicas: 2
    scaleTarget: 8
    model:
      modelFormat: {name: huggingface}
      storageUri: s3://models/translate
      resources: {limits: {nvidia.com/gpu: 1}}
---
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: classify
  annotations:
    headrace.dev/engine: synthetic
    autoscaling.knative.dev/scale-to-zero-pod-retention-period: 30m
spec:
  predictor:
    minReplicas: 0
    maxReplicas: 2
    scaleTarget: 8
    model:
      modelFormat: {name: huggingface}
      storageUri: s3://models/classify
      resources: {limits: {nvidia.com/gpu: 1}}

apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: smollm2
spec:
  predictor:
    minReplicas: 1
    maxReplicas: 3
    scaleTarget: 2  # requests at once, per replica
    model:
      modelFormat:
        name: huggingface
      storageUri: hf://HuggingFaceTB/SmolLM2-135M-Instruct

# The service that fine-tune.yaml makes new weights for.
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: smollm2
spec:
  predictor:
    model:
      modelFormat: {name: huggingface}
      storageUri: s3://models/smollm2
      envFrom: [{secretRef: {name: s3}}]

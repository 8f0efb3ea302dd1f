# One service for each input of a revision's hash or of a pod. All credentials are made up.
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata: {name: plain}
spec:
  predictor:
    model: {modelFormat: {name: huggingface}, storageUri: "hf://owner/model:v2"}
---
apiVersion: v1
kind: Secret
metadata:
  name: s3
  namespace: team
  annotations:
    serving.kserve.io/s3-endpoint: "store.example:9000"
    serving.kserve.io/s3-usehttps: "1"
    serving.kserve.io/s3-region: eu-west-1
    serving.kserve.io/s3-cabundle-configmap: store-ca
stringData: {AWS_ACCESS_KEY_ID: id, AWS_SECRET_ACCESS_KEY: secret}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: s3, namespace: team}
secrets: [{name: s3}]
---
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata: {name: s3, namespace: team}
spec:
  predictor:
    minReplicas: 2
    maxReplicas: 8
    scaleTarget: 5
    containerConcurrency: 12
    timeout: 120
    canaryTrafficPercent: 10
    serviceAccountName: s3
    nodeSelector: {pool: gpu}
    labels: {team: search}
    annotations: {example.com/restart: "1"}
    model:
      modelFormat: {name: pytorch}
      runtimeVersion: "2"
      storageUri: s3://models/llama/
      args: [--model_name=llama, --model_dir=/mnt/models/v2, --max-model-len, "4096"]
      env: [{name: VLLM_LOGGING_LEVEL, value: DEBUG}]
      resources: {limits: {nvidia.com/gpu: 2, memory: 20Gi}}
---
apiVersion: v1
kind: Secret
metadata: {name: storage-config}
stringData: {store: '{"type": "s3", "bucket": "models"}'}
---
apiVersion: headrace.dev/v1beta1
kind: InferenceService
metadata:
  name: a-service-whose-name-is-so-long-that-its-children-get-a-hash
  annotations: {autoscaling.knative.dev/metric: rps, autoscaling.knative.dev/target: "3"}
spec:
  predictor:
    minReplicas: 0
    model:
      storage: {key: store, path: llama, parameters: {region: eu-west-1}}
---
apiVersion: v1
kind: Secret
metadata: {name: keys}
stringData: {keys: "sk-chat priority=high\nsk-batch\n"}
---
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: keys
  annotations: {headrace.dev/api-keys-secret: keys, headrace.dev/engine: synthetic}
spec:
  predictor:
    model: {storageUri: "pvc://weights/llama", args: [--api-key=sk-inline]}
---
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata: {name: adapters}
spec:
  predictor:
    storageUris:
      - {uri: "s3://models/llama", mountPath: /mnt/models/base}
      - {uri: "s3://models/adapters/sql", mountPath: /mnt/models/sql}
    model:
      args: [--lora-modules, sql=/mnt/models/sql, "support=s3://models/adapters/support"]
      resources: {limits: {nvidia.com/gpu: 1}}
---
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata: {name: custom}
spec:
  predictor:
    containers:
      - name: kserve-container
        image: example/server:1
        args: [--model, /mnt/models]
        ports: [{containerPort: 8000}]
        env: [{name: STORAGE_URI, value: "s3://models/llama"}]
      - {name: log-shipper, image: "example/shipper:1"}
---
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata: {name: vllm}
spec:
  containers:
    - name: kserve-container
      image: example/vllm:1
      args: [--model=/mnt/models, "--served-model-name={{.Name}}", --port=8080]
---
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata: {name: runtime}
spec:
  predictor:
    model: {runtime: vllm, storageUri: "s3://models/llama"}
---
apiVersion: v1
kind: Node
metadata: {name: gpu-0, labels: {ib.coreweave.cloud/fabric: a}}
status: {allocatable: {nvidia.com/gpu: "8", rdma/ib: "1"}}
---
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: multi-node
  annotations: {headrace.dev/network-tier: best}
spec:
  predictor:
    model: {storageUri: "s3://models/llama-405b", resources: {limits: {nvidia.com/gpu: 8}}}
    workerSpec: {tensorParallelSize: 8, pipelineParallelSize: 2}
---
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata: {name: tpu}
spec:
  predictor:
    nodeSelector:
      cloud.google.com/gke-tpu-accelerator: tpu-v5-lite-podslice
      cloud.google.com/gke-tpu-topology: 4x4
    model: {storageUri: "s3://models/llama", resources: {limits: {google.com/tpu: 4}}}

apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: pytorch
  annotations: {headrace.dev/node-wait-seconds: "60"}
spec:
  runPolicy:
    suspend: true
    backoffLimit: 5
    activeDeadlineSeconds: 3600
    ttlSecondsAfterFinished: 600
    cleanPodPolicy: Running
  pytorchReplicaSpecs:
    Master: &role
      replicas: 1
      restartPolicy: ExitCode
      template:
        spec:
          containers:
            - name: pytorch
              image: example/train:1
              command: [python, train.py]
              resources: {limits: {nvidia.com/gpu: 1}}
    Worker: *role

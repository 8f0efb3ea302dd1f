apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata: {name: torch}
spec:
  runtimeRef: {name: torch-distributed}
  trainer:
    image: example/train:1
    command: [torchrun, train.py]
    numNodes: 2
    resourcesPerNode: {limits: {nvidia.com/gpu: 2}}

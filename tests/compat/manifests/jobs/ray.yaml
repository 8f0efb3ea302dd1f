apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata: {name: ray}
spec:
  runtimeRef: {name: ray}
  trainer:
    image: example/train:1
    command: [python, train.py]
    numNodes: 2
    resourcesPerNode: {limits: {nvidia.com/gpu: 2}}

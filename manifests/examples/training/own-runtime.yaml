# A team's runtime, and a job that changes one variable of it. Each run gets a new name:
#   headrace job run own-runtime.yaml --local
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata:
  name: team-torch
spec:
  mlPolicy:
    numNodes: 2
    torch: {numProcPerNode: 1}
  template:
    spec:
      failurePolicy: {maxRestarts: 2}
      replicatedJobs:
        - name: node
          template:
            metadata:
              labels: {trainer.kubeflow.org/trainjob-ancestor-step: trainer}
            spec:
              template:
                spec:
                  containers:
                    - name: node
                      image: pytorch/pytorch:2.7.1-cuda12.8-cudnn9-runtime
                      command: [python3, -m, torch.distributed.run, --no-python]
                      args: [sh, -c, 'echo "$TEAM: rank $RANK of $WORLD_SIZE, seed $SEED"']
                      env:
                        - {name: TEAM, value: search}
                        - {name: SEED, value: "0"}
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  generateName: experiment-
spec:
  runtimeRef: {name: team-torch, kind: TrainingRuntime}
  trainer:
    env: [{name: SEED, value: "7"}]

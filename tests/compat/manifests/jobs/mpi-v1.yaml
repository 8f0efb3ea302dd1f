apiVersion: kubeflow.org/v1
kind: MPIJob
metadata: {name: mpi-v1}
spec:
  slotsPerWorker: 2
  mpiReplicaSpecs:
    Launcher:
      template:
        spec:
          containers: [{name: mpi, image: "example/train:1", command: [mpirun, python, train.py]}]
    Worker:
      replicas: 1
      template:
        spec:
          containers: [{name: mpi, image: "example/train:1"}]

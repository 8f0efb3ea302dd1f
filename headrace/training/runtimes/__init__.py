"""Finds and reads Kubeflow Trainer's TrainingRuntimes and ClusterTrainingRuntimes.

`catalog` finds the one that a TrainJob names, `read` turns it into a `Runtime`, and `overrides`
puts the job's own settings on top.
"""

# Measures all-reduce bus bandwidth by message size, to show whether the fabric is in use:
#   headrace job run all-reduce.yaml
# The fabric's capability needs a namespace whose Pod Security level is privileged.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: all-reduce
  annotations:
    headrace.dev/network-tier: best  # remove this to measure the ordinary network
spec:
  runtimeRef: {name: torch-distributed}
  trainer:
    numNodes: 2
    command: [python3, -m, torch.distributed.run, /code/all_reduce.py]
    resourcesPerNode:
      limits: {nvidia.com/gpu: 8}
  podTemplateOverrides:
    - targetJobs: [{name: node}]
      spec:
        volumes: [{name: code, configMap: {name: all-reduce-code}}]
        containers:
          - name: node
            volumeMounts: [{name: code, mountPath: /code}]
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: all-reduce-code
data:
  all_reduce.py: |
    import os
    import time

    import torch
    import torch.distributed as dist

    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    largest_bytes = 4 << 30 if on_gpu else 16 << 20
    warm_ups, rounds = 5, 20


    def seconds_for(count, data):
        dist.barrier()
        began = time.perf_counter()
        for _ in range(count):
            dist.all_reduce(data)
        if on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter() - began


    if rank == 0:
        print(f"{ranks} ranks over {dist.get_backend()}")
        print(f"{'bytes':>12} {'time (us)':>12} {'algbw (GB/s)':>13} {'busbw (GB/s)':>13}")
    size_bytes = 1 << 10
    while size_bytes <= largest_bytes:
        data = torch.full([size_bytes // 4], rank + 1.0, device=device)
        dist.all_reduce(data)
        assert (data == ranks * (ranks + 1) / 2).all(), "the sum is wrong"
        seconds_for(warm_ups, data.zero_())
        seconds = torch.tensor(seconds_for(rounds, data) / rounds, device=device)
        dist.all_reduce(seconds)
        mean_s = seconds.item() / ranks
        # As nccl-tests defines them. The factor is what each link carries of the message, which
        # makes the figure comparable with the links' speed, whatever the number of ranks.
        algorithm = size_bytes / mean_s / 1e9
        bus = algorithm * 2 * (ranks - 1) / ranks
        if rank == 0:
            print(f"{size_bytes:12} {mean_s * 1e6:12.1f} {algorithm:13.4f} {bus:13.4f}")
        size_bytes *= 4
    dist.destroy_process_group()

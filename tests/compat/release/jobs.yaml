# Recorded from e0fbdc6. Do not edit.
jax:
  Service default/jax:
    apiVersion: v1
    kind: Service
    metadata:
      name: jax
      namespace: default
      labels: {headrace.dev/job: jax}
    spec:
      clusterIP: None
      publishNotReadyAddresses: true
      selector: {headrace.dev/job: jax}
  Job default/jax-node-0-0:
    apiVersion: batch/v1
    kind: Job
    metadata:
      name: jax-node-0-0
      labels: {headrace.dev/job: jax, headrace.dev/rank: node-0, headrace.dev/attempt: '0'}
      namespace: default
    spec:
      completions: 1
      parallelism: 1
      backoffLimit: 0
      suspend: false
      template:
        metadata:
          labels: {headrace.dev/gang: jax, training.kubeflow.org/job-name: jax, headrace.dev/job: jax, headrace.dev/rank: node-0, headrace.dev/attempt: '0'}
          annotations: {kubectl.kubernetes.io/default-container: node}
        spec:
          priorityClassName: headrace-training
          enableServiceLinks: false
          shareProcessNamespace: true
          containers:
          - name: node
            image: example/train:1
            command: [python, train.py]
            resources:
              limits: {nvidia.com/gpu: '2'}
            env:
            - {name: HEADRACE_RANK, value: '0'}
            - {name: HEADRACE_HOSTS, value: 'jax-node-0-0.jax,jax-node-0-1.jax'}
            - {name: PYTHONUNBUFFERED, value: '1'}
            - {name: JAX_NUM_PROCESSES, value: '2'}
            - {name: JAX_PROCESS_ID, value: '0'}
            - {name: JAX_COORDINATOR_ADDRESS, value: 'jax-node-0-0.jax:29500'}
            volumeMounts:
            - {name: headrace-shm, mountPath: /dev/shm}
            lifecycle:
              preStop:
                exec:
                  command: [sleep, '2']
          volumes:
          - name: headrace-shm
            emptyDir: {medium: Memory}
          tolerations:
          - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          restartPolicy: Never
          hostname: jax-node-0-0
          subdomain: jax
  Job default/jax-node-0-1:
    apiVersion: batch/v1
    kind: Job
    metadata:
      name: jax-node-0-1
      labels: {headrace.dev/job: jax, headrace.dev/rank: node-1, headrace.dev/attempt: '0'}
      namespace: default
    spec:
      completions: 1
      parallelism: 1
      backoffLimit: 0
      suspend: false
      template:
        metadata:
          labels: {headrace.dev/gang: jax, training.kubeflow.org/job-name: jax, headrace.dev/job: jax, headrace.dev/rank: node-1, headrace.dev/attempt: '0'}
          annotations: {kubectl.kubernetes.io/default-container: node}
        spec:
          priorityClassName: headrace-training
          enableServiceLinks: false
          shareProcessNamespace: true
          containers:
          - name: node
            image: example/train:1
            command: [python, train.py]
            resources:
              limits: {nvidia.com/gpu: '2'}
            env:
            - {name: HEADRACE_RANK, value: '1'}
            - {name: HEADRACE_HOSTS, value: 'jax-node-0-0.jax,jax-node-0-1.jax'}
            - {name: PYTHONUNBUFFERED, value: '1'}
            - {name: JAX_NUM_PROCESSES, value: '2'}
            - {name: JAX_PROCESS_ID, value: '1'}
            - {name: JAX_COORDINATOR_ADDRESS, value: 'jax-node-0-0.jax:29500'}
            volumeMounts:
            - {name: headrace-shm, mountPath: /dev/shm}
            lifecycle:
              preStop:
                exec:
                  command: [sleep, '2']
          volumes:
          - name: headrace-shm
            emptyDir: {medium: Memory}
          tolerations:
          - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          restartPolicy: Never
          hostname: jax-node-0-1
          subdomain: jax
  ConfigMap default/jax-record:
    apiVersion: v1
    kind: ConfigMap
    metadata:
      name: jax-record
      labels: {headrace.dev/job-record: 'true', headrace.dev/job: jax}
      namespace: default
    data:
      record.json:
        version: 1
        kind: TrainJob
        roles:
        - [node-0, lead, Never]
        - [node-1, lead, Never]
        policy: {max_retries: 3, deadline_s: null, keep_s: null, clean: Running, node_wait_s: 300}
        state:
          phase: Created
          message: <any>
          attempt: 0
          retries: 0
          held: false
          began_s: null
          resume_s: 0
          ended_s: null
          exit_code: null
          failed_rank: ''
          last_lines: []
mpi-v1:
  ConfigMap default/mpi-v1-config:
    apiVersion: v1
    kind: ConfigMap
    metadata:
      name: mpi-v1-config
      namespace: default
      labels: {headrace.dev/job: mpi-v1}
    data: {kubexec.sh: '#!/bin/sh

        exec python3 /etc/mpi/rsh.py "$@"

        ', rsh.py: <any>, hostfile: 'mpi-v1-worker-0 slots=2

        ', discover_hosts.sh: '#!/bin/sh

        echo mpi-v1-worker-0:2

        '}
  Secret default/mpi-v1-key:
    apiVersion: v1
    kind: Secret
    metadata:
      name: mpi-v1-key
      namespace: default
      labels: {headrace.dev/job: mpi-v1}
    stringData: {key: <any>}
  Service default/mpi-v1:
    apiVersion: v1
    kind: Service
    metadata:
      name: mpi-v1
      namespace: default
      labels: {headrace.dev/job: mpi-v1}
    spec:
      clusterIP: None
      publishNotReadyAddresses: true
      selector: {headrace.dev/job: mpi-v1}
  Job default/mpi-v1-launcher:
    apiVersion: batch/v1
    kind: Job
    metadata:
      name: mpi-v1-launcher
      labels: {headrace.dev/job: mpi-v1, headrace.dev/rank: launcher, headrace.dev/attempt: '0'}
      namespace: default
    spec:
      completions: 1
      parallelism: 1
      backoffLimit: 0
      suspend: false
      template:
        metadata:
          labels: {headrace.dev/gang: mpi-v1, training.kubeflow.org/job-name: mpi-v1, headrace.dev/job: mpi-v1, headrace.dev/rank: launcher, headrace.dev/attempt: '0'}
          annotations: {kubectl.kubernetes.io/default-container: mpi}
        spec:
          priorityClassName: headrace-training
          enableServiceLinks: false
          shareProcessNamespace: true
          containers:
          - name: mpi
            image: example/train:1
            command: [mpirun, python, train.py]
            volumeMounts:
            - {name: headrace-key, mountPath: /etc/mpi-key}
            - {name: headrace-files, mountPath: /etc/mpi}
            - {name: headrace-shm, mountPath: /dev/shm}
            env:
            - {name: HEADRACE_RANK, value: '0'}
            - {name: HEADRACE_HOSTS, value: 'mpi-v1-launcher.mpi-v1,mpi-v1-worker-0.mpi-v1'}
            - {name: PYTHONUNBUFFERED, value: '1'}
            - {name: OMPI_MCA_orte_default_hostfile, value: /etc/mpi/hostfile}
            - {name: OMPI_MCA_orte_set_default_slots, value: '2'}
            - {name: OMPI_MCA_plm_rsh_agent, value: /etc/mpi/kubexec.sh}
            - {name: I_MPI_HYDRA_BOOTSTRAP_EXEC, value: /etc/mpi/kubexec.sh}
            - {name: I_MPI_HYDRA_BOOTSTRAP, value: rsh}
            - {name: NVIDIA_VISIBLE_DEVICES, value: ''}
            - {name: HEADRACE_DOMAIN, value: mpi-v1}
            lifecycle:
              preStop:
                exec:
                  command: [sleep, '2']
            resources: {}
          volumes:
          - name: headrace-key
            secret: {secretName: mpi-v1-key}
          - name: headrace-files
            configMap: {name: mpi-v1-config, defaultMode: 365}
          - name: headrace-shm
            emptyDir: {medium: Memory}
          restartPolicy: Never
          hostname: mpi-v1-launcher
          subdomain: mpi-v1
  Job default/mpi-v1-worker-0:
    apiVersion: batch/v1
    kind: Job
    metadata:
      name: mpi-v1-worker-0
      labels: {headrace.dev/job: mpi-v1, headrace.dev/rank: worker-0, headrace.dev/attempt: '0'}
      namespace: default
    spec:
      completions: 1
      parallelism: 1
      backoffLimit: 0
      suspend: false
      template:
        metadata:
          labels: {headrace.dev/gang: mpi-v1, training.kubeflow.org/job-name: mpi-v1, headrace.dev/job: mpi-v1, headrace.dev/rank: worker-0, headrace.dev/attempt: '0'}
          annotations: {kubectl.kubernetes.io/default-container: mpi}
        spec:
          priorityClassName: headrace-training
          enableServiceLinks: false
          shareProcessNamespace: true
          containers:
          - name: mpi
            image: example/train:1
            volumeMounts:
            - {name: headrace-key, mountPath: /etc/mpi-key}
            - {name: headrace-files, mountPath: /etc/mpi}
            - {name: headrace-shm, mountPath: /dev/shm}
            env:
            - {name: HEADRACE_RANK, value: '1'}
            - {name: HEADRACE_HOSTS, value: 'mpi-v1-launcher.mpi-v1,mpi-v1-worker-0.mpi-v1'}
            - {name: PYTHONUNBUFFERED, value: '1'}
            - {name: HEADRACE_DOMAIN, value: mpi-v1}
            command: [python3, /etc/mpi/rsh.py, --serve]
            args: []
            lifecycle:
              preStop:
                exec:
                  command: [sleep, '2']
            resources: {}
          volumes:
          - name: headrace-key
            secret: {secretName: mpi-v1-key}
          - name: headrace-files
            configMap: {name: mpi-v1-config, defaultMode: 365}
          - name: headrace-shm
            emptyDir: {medium: Memory}
          restartPolicy: Never
          hostname: mpi-v1-worker-0
          subdomain: mpi-v1
  ConfigMap default/mpi-v1-record:
    apiVersion: v1
    kind: ConfigMap
    metadata:
      name: mpi-v1-record
      labels: {headrace.dev/job-record: 'true', headrace.dev/job: mpi-v1}
      namespace: default
    data:
      record.json:
        version: 1
        kind: MPIJob
        roles:
        - [launcher, lead, Never]
        - [worker-0, helper, Never]
        policy: {max_retries: 3, deadline_s: null, keep_s: null, clean: None, node_wait_s: 300}
        state:
          phase: Created
          message: <any>
          attempt: 0
          retries: 0
          held: false
          began_s: null
          resume_s: 0
          ended_s: null
          exit_code: null
          failed_rank: ''
          last_lines: []
mpi-v2beta1:
  ConfigMap default/mpi-v2beta1-config:
    apiVersion: v1
    kind: ConfigMap
    metadata:
      name: mpi-v2beta1-config
      namespace: default
      labels: {headrace.dev/job: mpi-v2beta1}
    data: {hostfile: 'mpi-v2beta1-worker-0.mpi-v2beta1.default.svc slots=2

        ', discover_hosts.sh: '#!/bin/sh

        echo mpi-v2beta1-worker-0.mpi-v2beta1.default.svc:2

        '}
  Secret default/mpi-v2beta1-ssh:
    apiVersion: v1
    kind: Secret
    metadata:
      name: mpi-v2beta1-ssh
      namespace: default
      labels: {headrace.dev/job: mpi-v2beta1}
    stringData: {id_rsa: <any>, id_rsa.pub: <any>, authorized_keys: <any>}
  Service default/mpi-v2beta1:
    apiVersion: v1
    kind: Service
    metadata:
      name: mpi-v2beta1
      namespace: default
      labels: {headrace.dev/job: mpi-v2beta1}
    spec:
      clusterIP: None
      publishNotReadyAddresses: true
      selector: {headrace.dev/job: mpi-v2beta1}
  Job default/mpi-v2beta1-launcher:
    apiVersion: batch/v1
    kind: Job
    metadata:
      name: mpi-v2beta1-launcher
      labels: {headrace.dev/job: mpi-v2beta1, headrace.dev/rank: launcher, headrace.dev/attempt: '0'}
      namespace: default
    spec:
      completions: 1
      parallelism: 1
      backoffLimit: 0
      suspend: false
      template:
        metadata:
          labels: {headrace.dev/gang: mpi-v2beta1, training.kubeflow.org/job-name: mpi-v2beta1, headrace.dev/job: mpi-v2beta1, headrace.dev/rank: launcher, headrace.dev/attempt: '0'}
          annotations: {kubectl.kubernetes.io/default-container: mpi}
        spec:
          priorityClassName: headrace-training
          enableServiceLinks: false
          shareProcessNamespace: true
          containers:
          - name: mpi
            image: example/train:1
            command: [mpirun, python, train.py]
            volumeMounts:
            - {name: headrace-ssh, mountPath: /root/.ssh}
            - {name: headrace-files, mountPath: /etc/mpi}
            - {name: headrace-shm, mountPath: /dev/shm}
            env:
            - {name: HEADRACE_RANK, value: '0'}
            - {name: HEADRACE_HOSTS, value: 'mpi-v2beta1-launcher.mpi-v2beta1,mpi-v2beta1-worker-0.mpi-v2beta1'}
            - {name: PYTHONUNBUFFERED, value: '1'}
            - {name: OMPI_MCA_orte_default_hostfile, value: /etc/mpi/hostfile}
            - {name: OMPI_MCA_orte_set_default_slots, value: '2'}
            - {name: OMPI_MCA_orte_keep_fqdn_hostnames, value: 'true'}
            - {name: OMPI_MCA_plm_rsh_args, value: -o ConnectionAttempts=60 -o StrictHostKeyChecking=no}
            - {name: I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS, value: -o ConnectionAttempts=60 -o StrictHostKeyChecking=no}
            - {name: HYDRA_LAUNCH_EXTRA_ARGS, value: -o ConnectionAttempts=60 -o StrictHostKeyChecking=no}
            - {name: NVIDIA_VISIBLE_DEVICES, value: ''}
            lifecycle:
              preStop:
                exec:
                  command: [sleep, '2']
            resources: {}
          initContainers:
          - image: example/train:1
            name: headrace-wait
            command: [sh, -c, for host; do until getent hosts "$host"; do sleep 1; done; done, sh, mpi-v2beta1-worker-0.mpi-v2beta1.default.svc]
          volumes:
          - name: headrace-ssh
            secret: {secretName: mpi-v2beta1-ssh, defaultMode: 384}
          - name: headrace-files
            configMap: {name: mpi-v2beta1-config, defaultMode: 365}
          - name: headrace-shm
            emptyDir: {medium: Memory}
          restartPolicy: Never
          hostname: mpi-v2beta1-launcher
          subdomain: mpi-v2beta1
  Job default/mpi-v2beta1-worker-0:
    apiVersion: batch/v1
    kind: Job
    metadata:
      name: mpi-v2beta1-worker-0
      labels: {headrace.dev/job: mpi-v2beta1, headrace.dev/rank: worker-0, headrace.dev/attempt: '0'}
      namespace: default
    spec:
      completions: 1
      parallelism: 1
      backoffLimit: 0
      suspend: false
      template:
        metadata:
          labels: {headrace.dev/gang: mpi-v2beta1, training.kubeflow.org/job-name: mpi-v2beta1, headrace.dev/job: mpi-v2beta1, headrace.dev/rank: worker-0, headrace.dev/attempt: '0'}
          annotations: {kubectl.kubernetes.io/default-container: mpi}
        spec:
          priorityClassName: headrace-training
          enableServiceLinks: false
          shareProcessNamespace: true
          containers:
          - name: mpi
            image: example/train:1
            volumeMounts:
            - {name: headrace-ssh, mountPath: /root/.ssh}
            - {name: headrace-files, mountPath: /etc/mpi}
            - {name: headrace-shm, mountPath: /dev/shm}
            command: [/usr/sbin/sshd, -De, -o, StrictModes=no]
            env:
            - {name: HEADRACE_RANK, value: '1'}
            - {name: HEADRACE_HOSTS, value: 'mpi-v2beta1-launcher.mpi-v2beta1,mpi-v2beta1-worker-0.mpi-v2beta1'}
            - {name: PYTHONUNBUFFERED, value: '1'}
            lifecycle:
              preStop:
                exec:
                  command: [sleep, '2']
            resources: {}
          volumes:
          - name: headrace-ssh
            secret: {secretName: mpi-v2beta1-ssh, defaultMode: 384}
          - name: headrace-files
            configMap: {name: mpi-v2beta1-config, defaultMode: 365}
          - name: headrace-shm
            emptyDir: {medium: Memory}
          restartPolicy: Never
          hostname: mpi-v2beta1-worker-0
          subdomain: mpi-v2beta1
  ConfigMap default/mpi-v2beta1-record:
    apiVersion: v1
    kind: ConfigMap
    metadata:
      name: mpi-v2beta1-record
      labels: {headrace.dev/job-record: 'true', headrace.dev/job: mpi-v2beta1}
      namespace: default
    data:
      record.json:
        version: 1
        kind: MPIJob
        roles:
        - [launcher, lead, OnFailure]
        - [worker-0, helper, Never]
        policy: {max_retries: 3, deadline_s: null, keep_s: null, clean: None, node_wait_s: 300}
        state:
          phase: Created
          message: <any>
          attempt: 0
          retries: 0
          held: false
          began_s: null
          resume_s: 0
          ended_s: null
          exit_code: null
          failed_rank: ''
          last_lines: []
pytorch:
  Service default/pytorch:
    apiVersion: v1
    kind: Service
    metadata:
      name: pytorch
      namespace: default
      labels: {headrace.dev/job: pytorch}
    spec:
      clusterIP: None
      publishNotReadyAddresses: true
      selector: {headrace.dev/job: pytorch}
  Job default/pytorch-master-0:
    apiVersion: batch/v1
    kind: Job
    metadata:
      name: pytorch-master-0
      labels: {headrace.dev/job: pytorch, headrace.dev/rank: master-0, headrace.dev/attempt: '0'}
      namespace: default
    spec:
      completions: 1
      parallelism: 1
      backoffLimit: 0
      suspend: true
      template:
        metadata:
          labels: {headrace.dev/gang: pytorch, training.kubeflow.org/job-name: pytorch, headrace.dev/job: pytorch, headrace.dev/rank: master-0, headrace.dev/attempt: '0'}
          annotations: {kubectl.kubernetes.io/default-container: pytorch}
        spec:
          priorityClassName: headrace-training
          enableServiceLinks: false
          shareProcessNamespace: true
          containers:
          - name: pytorch
            image: example/train:1
            command: [python, train.py]
            resources:
              limits: {nvidia.com/gpu: '1'}
            env:
            - {name: HEADRACE_RANK, value: '0'}
            - {name: HEADRACE_HOSTS, value: 'pytorch-master-0.pytorch,pytorch-worker-0.pytorch'}
            - {name: PYTHONUNBUFFERED, value: '1'}
            - {name: MASTER_ADDR, value: pytorch-master-0.pytorch}
            - {name: PET_MASTER_ADDR, value: pytorch-master-0.pytorch}
            - {name: MASTER_PORT, value: '23456'}
            - {name: PET_MASTER_PORT, value: '23456'}
            - {name: WORLD_SIZE, value: '2'}
            - {name: PET_NNODES, value: '2'}
            - {name: PET_NPROC_PER_NODE, value: auto}
            - {name: RANK, value: '0'}
            - {name: PET_NODE_RANK, value: '0'}
            volumeMounts:
            - {name: headrace-shm, mountPath: /dev/shm}
            lifecycle:
              preStop:
                exec:
                  command: [sleep, '2']
          volumes:
          - name: headrace-shm
            emptyDir: {medium: Memory}
          tolerations:
          - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          restartPolicy: Never
          hostname: pytorch-master-0
          subdomain: pytorch
      activeDeadlineSeconds: 3630
  Job default/pytorch-worker-0:
    apiVersion: batch/v1
    kind: Job
    metadata:
      name: pytorch-worker-0
      labels: {headrace.dev/job: pytorch, headrace.dev/rank: worker-0, headrace.dev/attempt: '0'}
      namespace: default
    spec:
      completions: 1
      parallelism: 1
      backoffLimit: 0
      suspend: true
      template:
        metadata:
          labels: {headrace.dev/gang: pytorch, training.kubeflow.org/job-name: pytorch, headrace.dev/job: pytorch, headrace.dev/rank: worker-0, headrace.dev/attempt: '0'}
          annotations: {kubectl.kubernetes.io/default-container: pytorch}
        spec:
          priorityClassName: headrace-training
          enableServiceLinks: false
          shareProcessNamespace: true
          containers:
          - name: pytorch
            image: example/train:1
            command: [python, train.py]
            resources:
              limits: {nvidia.com/gpu: '1'}
            env:
            - {name: HEADRACE_RANK, value: '1'}
            - {name: HEADRACE_HOSTS, value: 'pytorch-master-0.pytorch,pytorch-worker-0.pytorch'}
            - {name: PYTHONUNBUFFERED, value: '1'}
            - {name: MASTER_ADDR, value: pytorch-master-0.pytorch}
            - {name: PET_MASTER_ADDR, value: pytorch-master-0.pytorch}
            - {name: MASTER_PORT, value: '23456'}
            - {name: PET_MASTER_PORT, value: '23456'}
            - {name: WORLD_SIZE, value: '2'}
            - {name: PET_NNODES, value: '2'}
            - {name: PET_NPROC_PER_NODE, value: auto}
            - {name: RANK, value: '1'}
            - {name: PET_NODE_RANK, value: '1'}
            volumeMounts:
            - {name: headrace-shm, mountPath: /dev/shm}
            lifecycle:
              preStop:
                exec:
                  command: [sleep, '2']
          volumes:
          - name: headrace-shm
            emptyDir: {medium: Memory}
          tolerations:
          - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          restartPolicy: Never
          hostname: pytorch-worker-0
          subdomain: pytorch
      activeDeadlineSeconds: 3630
  ConfigMap default/pytorch-record:
    apiVersion: v1
    kind: ConfigMap
    metadata:
      name: pytorch-record
      labels: {headrace.dev/job-record: 'true', headrace.dev/job: pytorch}
      namespace: default
    data:
      record.json:
        version: 1
        kind: PyTorchJob
        roles:
        - [master-0, lead, ExitCode]
        - [worker-0, peer, ExitCode]
        policy: {max_retries: 5, deadline_s: 3600, keep_s: 600, clean: Running, node_wait_s: 60}
        state:
          phase: Suspended
          message: <any>
          attempt: 0
          retries: 0
          held: true
          began_s: null
          resume_s: 0
          ended_s: null
          exit_code: null
          failed_rank: ''
          last_lines: []
ray:
  ConfigMap default/ray-config:
    apiVersion: v1
    kind: ConfigMap
    metadata:
      name: ray-config
      namespace: default
      labels: {headrace.dev/job: ray}
    data: {ray_rank.py: <any>}
  Secret default/ray-key:
    apiVersion: v1
    kind: Secret
    metadata:
      name: ray-key
      namespace: default
      labels: {headrace.dev/job: ray}
    stringData: {key: <any>}
  Service default/ray:
    apiVersion: v1
    kind: Service
    metadata:
      name: ray
      namespace: default
      labels: {headrace.dev/job: ray}
    spec:
      clusterIP: None
      publishNotReadyAddresses: true
      selector: {headrace.dev/job: ray}
  Job default/ray-node-0-0:
    apiVersion: batch/v1
    kind: Job
    metadata:
      name: ray-node-0-0
      labels: {headrace.dev/job: ray, headrace.dev/rank: head, headrace.dev/attempt: '0'}
      namespace: default
    spec:
      completions: 1
      parallelism: 1
      backoffLimit: 0
      suspend: false
      template:
        metadata:
          labels: {headrace.dev/gang: ray, training.kubeflow.org/job-name: ray, headrace.dev/job: ray, headrace.dev/rank: head, headrace.dev/attempt: '0'}
          annotations: {kubectl.kubernetes.io/default-container: node}
        spec:
          priorityClassName: headrace-training
          enableServiceLinks: false
          shareProcessNamespace: true
          containers:
          - name: node
            image: example/train:1
            command: [python3, /etc/headrace/job/ray_rank.py, '2', '0']
            resources:
              limits: {nvidia.com/gpu: '2'}
            env:
            - {name: HEADRACE_RANK, value: '0'}
            - {name: HEADRACE_HOSTS, value: 'ray-node-0-0.ray,ray-node-0-1.ray'}
            - {name: PYTHONUNBUFFERED, value: '1'}
            - {name: RAY_ADDRESS, value: 'ray-node-0-0.ray:6379'}
            - {name: RAY_AUTH_MODE, value: token}
            - {name: RAY_USAGE_STATS_ENABLED, value: '0'}
            - name: HEADRACE_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - name: RAY_AUTH_TOKEN
              valueFrom:
                secretKeyRef: {name: ray-key, key: key}
            args: [python, train.py]
            volumeMounts:
            - {name: headrace-files, mountPath: /etc/headrace/job}
            - {name: headrace-shm, mountPath: /dev/shm}
            lifecycle:
              preStop:
                exec:
                  command: [sleep, '2']
          volumes:
          - name: headrace-files
            configMap: {name: ray-config, defaultMode: 365}
          - name: headrace-shm
            emptyDir: {medium: Memory}
          tolerations:
          - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          restartPolicy: Never
          hostname: ray-node-0-0
          subdomain: ray
  Job default/ray-node-0-1:
    apiVersion: batch/v1
    kind: Job
    metadata:
      name: ray-node-0-1
      labels: {headrace.dev/job: ray, headrace.dev/rank: worker-0, headrace.dev/attempt: '0'}
      namespace: default
    spec:
      completions: 1
      parallelism: 1
      backoffLimit: 0
      suspend: false
      template:
        metadata:
          labels: {headrace.dev/gang: ray, training.kubeflow.org/job-name: ray, headrace.dev/job: ray, headrace.dev/rank: worker-0, headrace.dev/attempt: '0'}
          annotations: {kubectl.kubernetes.io/default-container: node}
        spec:
          priorityClassName: headrace-training
          enableServiceLinks: false
          shareProcessNamespace: true
          containers:
          - name: node
            image: example/train:1
            command: [python3, /etc/headrace/job/ray_rank.py, '2', '0']
            resources:
              limits: {nvidia.com/gpu: '2'}
            env:
            - {name: HEADRACE_RANK, value: '1'}
            - {name: HEADRACE_HOSTS, value: 'ray-node-0-0.ray,ray-node-0-1.ray'}
            - {name: PYTHONUNBUFFERED, value: '1'}
            - {name: RAY_ADDRESS, value: 'ray-node-0-0.ray:6379'}
            - {name: RAY_AUTH_MODE, value: token}
            - {name: RAY_USAGE_STATS_ENABLED, value: '0'}
            - name: HEADRACE_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - name: RAY_AUTH_TOKEN
              valueFrom:
                secretKeyRef: {name: ray-key, key: key}
            args: []
            volumeMounts:
            - {name: headrace-files, mountPath: /etc/headrace/job}
            - {name: headrace-shm, mountPath: /dev/shm}
            lifecycle:
              preStop:
                exec:
                  command: [sleep, '2']
          volumes:
          - name: headrace-files
            configMap: {name: ray-config, defaultMode: 365}
          - name: headrace-shm
            emptyDir: {medium: Memory}
          tolerations:
          - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          restartPolicy: Never
          hostname: ray-node-0-1
          subdomain: ray
  ConfigMap default/ray-record:
    apiVersion: v1
    kind: ConfigMap
    metadata:
      name: ray-record
      labels: {headrace.dev/job-record: 'true', headrace.dev/job: ray}
      namespace: default
    data:
      record.json:
        version: 1
        kind: TrainJob
        roles:
        - [head, lead, Never]
        - [worker-0, helper, Never]
        policy: {max_retries: 3, deadline_s: null, keep_s: null, clean: Running, node_wait_s: 300}
        state:
          phase: Created
          message: <any>
          attempt: 0
          retries: 0
          held: false
          began_s: null
          resume_s: 0
          ended_s: null
          exit_code: null
          failed_rank: ''
          last_lines: []
torch:
  Service default/torch:
    apiVersion: v1
    kind: Service
    metadata:
      name: torch
      namespace: default
      labels: {headrace.dev/job: torch}
    spec:
      clusterIP: None
      publishNotReadyAddresses: true
      selector: {headrace.dev/job: torch}
  Job default/torch-node-0-0:
    apiVersion: batch/v1
    kind: Job
    metadata:
      name: torch-node-0-0
      labels: {headrace.dev/job: torch, headrace.dev/rank: node-0, headrace.dev/attempt: '0'}
      namespace: default
    spec:
      completions: 1
      parallelism: 1
      backoffLimit: 0
      suspend: false
      template:
        metadata:
          labels: {headrace.dev/gang: torch, training.kubeflow.org/job-name: torch, headrace.dev/job: torch, headrace.dev/rank: node-0, headrace.dev/attempt: '0'}
          annotations: {kubectl.kubernetes.io/default-container: node}
        spec:
          priorityClassName: headrace-training
          enableServiceLinks: false
          shareProcessNamespace: true
          containers:
          - name: node
            image: example/train:1
            command: [torchrun, train.py]
            resources:
              limits: {nvidia.com/gpu: '2'}
            env:
            - {name: HEADRACE_RANK, value: '0'}
            - {name: HEADRACE_HOSTS, value: 'torch-node-0-0.torch,torch-node-0-1.torch'}
            - {name: PYTHONUNBUFFERED, value: '1'}
            - {name: PET_NNODES, value: '2'}
            - {name: PET_NODE_RANK, value: '0'}
            - {name: PET_MASTER_ADDR, value: torch-node-0-0.torch}
            - {name: PET_MASTER_PORT, value: '29500'}
            - {name: PET_NPROC_PER_NODE, value: auto}
            volumeMounts:
            - {name: headrace-shm, mountPath: /dev/shm}
            lifecycle:
              preStop:
                exec:
                  command: [sleep, '2']
          volumes:
          - name: headrace-shm
            emptyDir: {medium: Memory}
          tolerations:
          - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          restartPolicy: Never
          hostname: torch-node-0-0
          subdomain: torch
  Job default/torch-node-0-1:
    apiVersion: batch/v1
    kind: Job
    metadata:
      name: torch-node-0-1
      labels: {headrace.dev/job: torch, headrace.dev/rank: node-1, headrace.dev/attempt: '0'}
      namespace: default
    spec:
      completions: 1
      parallelism: 1
      backoffLimit: 0
      suspend: false
      template:
        metadata:
          labels: {headrace.dev/gang: torch, training.kubeflow.org/job-name: torch, headrace.dev/job: torch, headrace.dev/rank: node-1, headrace.dev/attempt: '0'}
          annotations: {kubectl.kubernetes.io/default-container: node}
        spec:
          priorityClassName: headrace-training
          enableServiceLinks: false
          shareProcessNamespace: true
          containers:
          - name: node
            image: example/train:1
            command: [torchrun, train.py]
            resources:
              limits: {nvidia.com/gpu: '2'}
            env:
            - {name: HEADRACE_RANK, value: '1'}
            - {name: HEADRACE_HOSTS, value: 'torch-node-0-0.torch,torch-node-0-1.torch'}
            - {name: PYTHONUNBUFFERED, value: '1'}
            - {name: PET_NNODES, value: '2'}
            - {name: PET_NODE_RANK, value: '1'}
            - {name: PET_MASTER_ADDR, value: torch-node-0-0.torch}
            - {name: PET_MASTER_PORT, value: '29500'}
            - {name: PET_NPROC_PER_NODE, value: auto}
            volumeMounts:
            - {name: headrace-shm, mountPath: /dev/shm}
            lifecycle:
              preStop:
                exec:
                  command: [sleep, '2']
          volumes:
          - name: headrace-shm
            emptyDir: {medium: Memory}
          tolerations:
          - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          restartPolicy: Never
          hostname: torch-node-0-1
          subdomain: torch
  ConfigMap default/torch-record:
    apiVersion: v1
    kind: ConfigMap
    metadata:
      name: torch-record
      labels: {headrace.dev/job-record: 'true', headrace.dev/job: torch}
      namespace: default
    data:
      record.json:
        version: 1
        kind: TrainJob
        roles:
        - [node-0, lead, Never]
        - [node-1, lead, Never]
        policy: {max_retries: 3, deadline_s: null, keep_s: null, clean: Running, node_wait_s: 300}
        state:
          phase: Created
          message: <any>
          attempt: 0
          retries: 0
          held: false
          began_s: null
          resume_s: 0
          ended_s: null
          exit_code: null
          failed_rank: ''
          last_lines: []

# Recorded from e0fbdc6. Do not edit.
Deployment default/plain-predictor-77668563:
  apiVersion: apps/v1
  kind: Deployment
  metadata:
    name: plain-predictor-77668563
    namespace: default
    labels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: plain, headrace.dev/revision: '77668563'}
  spec:
    replicas: 1
    selector:
      matchLabels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: plain, headrace.dev/revision: '77668563'}
    template:
      metadata:
        labels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: plain, headrace.dev/revision: '77668563', serving.kserve.io/inferenceservice: plain}
        annotations: {kubectl.kubernetes.io/default-container: kserve-container}
      spec:
        automountServiceAccountToken: false
        enableServiceLinks: false
        topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: plain}
        containers:
        - image: headrace-cpu:VERSION
          terminationMessagePolicy: FallbackToLogsOnError
          command: [headrace]
          args: [serve, --name=plain, --engine=auto, --gpus=0, --drain-timeout=300, --host=0.0.0.0, --port=8080, --cause-file=/dev/termination-log, --link-dir=/mnt/models,
            --, 'hf://owner/model:v2']
          env:
          - name: OMP_NUM_THREADS
            valueFrom:
              resourceFieldRef: {resource: limits.cpu}
          - {name: HOME, value: /tmp}
          - {name: XDG_CACHE_HOME, value: /var/cache/headrace}
          ports:
          - {name: replica, containerPort: 8080}
          volumeMounts:
          - {name: headrace-cache, mountPath: /var/cache/headrace}
          - {name: headrace-models, mountPath: /mnt/models}
          - {name: headrace-tmp, mountPath: /tmp}
          - {name: headrace-shm, mountPath: /dev/shm}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
            readOnlyRootFilesystem: true
            runAsNonRoot: true
            seccompProfile: {type: RuntimeDefault}
          startupProbe:
            httpGet: {path: /health, port: replica}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 600
          livenessProbe:
            httpGet: {path: /health, port: replica}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 6
            terminationGracePeriodSeconds: 2
          readinessProbe:
            httpGet: {path: /ready, port: replica}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 3
          lifecycle:
            preStop:
              exec:
                command: [headrace, pre-stop, '8080']
          name: kserve-container
          resources: {}
        volumes:
        - name: headrace-cache
          emptyDir: {}
        - name: headrace-models
          emptyDir: {}
        - name: headrace-tmp
          emptyDir: {}
        - name: headrace-shm
          emptyDir: {medium: Memory}
        terminationGracePeriodSeconds: 330
    revisionHistoryLimit: 1
    strategy:
      type: RollingUpdate
      rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
Service default/plain-predictor:
  apiVersion: v1
  kind: Service
  metadata:
    name: plain-predictor
    namespace: default
    labels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: plain}
  spec: {type: ExternalName, externalName: headrace-gateway.headrace-system.svc.cluster.local}
PodDisruptionBudget default/plain-predictor:
  apiVersion: policy/v1
  kind: PodDisruptionBudget
  metadata:
    name: plain-predictor
    namespace: default
    labels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: plain}
  spec:
    selector:
      matchLabels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: plain}
    maxUnavailable: 1
    unhealthyPodEvictionPolicy: AlwaysAllow
NetworkPolicy default/plain-predictor:
  apiVersion: networking.k8s.io/v1
  kind: NetworkPolicy
  metadata:
    name: plain-predictor
    namespace: default
    labels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: plain}
  spec:
    podSelector:
      matchLabels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: plain}
    policyTypes: [Ingress]
    ingress:
    - from:
      - namespaceSelector:
          matchLabels: {kubernetes.io/metadata.name: headrace-system}
        podSelector:
          matchLabels: {app.kubernetes.io/part-of: headrace}
      ports:
      - {port: replica, protocol: TCP}
    - from:
      - podSelector:
          matchLabels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: plain}
          matchExpressions:
          - {key: headrace.dev/gang, operator: Exists}
Deployment team/s3-predictor-39aa831f:
  apiVersion: apps/v1
  kind: Deployment
  metadata:
    name: s3-predictor-39aa831f
    namespace: team
    labels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: s3, headrace.dev/revision: 39aa831f}
  spec:
    replicas: 2
    selector:
      matchLabels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: s3, headrace.dev/revision: 39aa831f}
    template:
      metadata:
        labels: {team: search, app.kubernetes.io/managed-by: headrace, headrace.dev/service: s3, headrace.dev/revision: 39aa831f, serving.kserve.io/inferenceservice: s3}
        annotations: {kubectl.kubernetes.io/default-container: kserve-container, example.com/restart: '1'}
      spec:
        automountServiceAccountToken: false
        enableServiceLinks: false
        nodeSelector: {pool: gpu}
        topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: s3}
        serviceAccountName: s3
        containers:
        - image: headrace-vllm:VERSION
          terminationMessagePolicy: FallbackToLogsOnError
          env:
          - name: AWS_ACCESS_KEY_ID
            valueFrom:
              secretKeyRef: {name: s3, key: AWS_ACCESS_KEY_ID}
          - name: AWS_SECRET_ACCESS_KEY
            valueFrom:
              secretKeyRef: {name: s3, key: AWS_SECRET_ACCESS_KEY}
          - {name: S3_ENDPOINT, value: 'store.example:9000'}
          - {name: S3_USE_HTTPS, value: '1'}
          - {name: AWS_DEFAULT_REGION, value: eu-west-1}
          - {name: HOME, value: /tmp}
          - {name: XDG_CACHE_HOME, value: /var/cache/headrace}
          - {name: AWS_CA_BUNDLE, value: /etc/headrace/ca/cabundle.crt}
          - {name: VLLM_LOGGING_LEVEL, value: DEBUG}
          resources:
            limits: {nvidia.com/gpu: '2', memory: 20Gi}
          command: [headrace]
          args: [serve, --name=llama, --engine=auto, --gpus=2, --drain-timeout=120, --host=0.0.0.0, --port=8080, --cause-file=/dev/termination-log, --link-dir=/mnt/models,
            --max-concurrency=12, --subfolder=v2, --, 's3://models/llama/', --max-model-len, '4096']
          ports:
          - {name: replica, containerPort: 8080}
          volumeMounts:
          - {name: headrace-cache, mountPath: /var/cache/headrace}
          - {name: headrace-models, mountPath: /mnt/models}
          - {name: headrace-tmp, mountPath: /tmp}
          - {name: headrace-ca, mountPath: /etc/headrace/ca, readOnly: true}
          - {name: headrace-shm, mountPath: /dev/shm}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
            readOnlyRootFilesystem: true
            runAsNonRoot: true
            seccompProfile: {type: RuntimeDefault}
          startupProbe:
            httpGet: {path: /health, port: replica}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 600
          livenessProbe:
            httpGet: {path: /health, port: replica}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 6
            terminationGracePeriodSeconds: 2
          readinessProbe:
            httpGet: {path: /ready, port: replica}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 3
          lifecycle:
            preStop:
              exec:
                command: [headrace, pre-stop, '8080']
          name: kserve-container
        tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
        volumes:
        - name: headrace-cache
          emptyDir: {}
        - name: headrace-models
          emptyDir: {}
        - name: headrace-tmp
          emptyDir: {}
        - name: headrace-ca
          configMap: {name: store-ca}
        - name: headrace-shm
          emptyDir: {medium: Memory}
        terminationGracePeriodSeconds: 150
    revisionHistoryLimit: 1
    strategy:
      type: RollingUpdate
      rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
Service team/s3-predictor:
  apiVersion: v1
  kind: Service
  metadata:
    name: s3-predictor
    namespace: team
    labels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: s3}
  spec: {type: ExternalName, externalName: headrace-gateway.headrace-system.svc.cluster.local}
PodDisruptionBudget team/s3-predictor:
  apiVersion: policy/v1
  kind: PodDisruptionBudget
  metadata:
    name: s3-predictor
    namespace: team
    labels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: s3}
  spec:
    selector:
      matchLabels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: s3}
    maxUnavailable: 1
    unhealthyPodEvictionPolicy: AlwaysAllow
NetworkPolicy team/s3-predictor:
  apiVersion: networking.k8s.io/v1
  kind: NetworkPolicy
  metadata:
    name: s3-predictor
    namespace: team
    labels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: s3}
  spec:
    podSelector:
      matchLabels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: s3}
    policyTypes: [Ingress]
    ingress:
    - from:
      - namespaceSelector:
          matchLabels: {kubernetes.io/metadata.name: headrace-system}
        podSelector:
          matchLabels: {app.kubernetes.io/part-of: headrace}
      ports:
      - {port: replica, protocol: TCP}
    - from:
      - podSelector:
          matchLabels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: s3}
          matchExpressions:
          - {key: headrace.dev/gang, operator: Exists}
Deployment default/a-service-whose-name-is-so-long-tha-69fc947f-predictor-95ab75ca:
  apiVersion: apps/v1
  kind: Deployment
  metadata:
    name: a-service-whose-name-is-so-long-tha-69fc947f-predictor-95ab75ca
    namespace: default
    labels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: a-service-whose-name-is-so-long-that-its-children-get-a-hash, headrace.dev/revision: 95ab75ca}
  spec:
    replicas: 0
    selector:
      matchLabels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: a-service-whose-name-is-so-long-that-its-children-get-a-hash, headrace.dev/revision: 95ab75ca}
    template:
      metadata:
        labels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: a-service-whose-name-is-so-long-that-its-children-get-a-hash, headrace.dev/revision: 95ab75ca}
        annotations: {kubectl.kubernetes.io/default-container: kserve-container}
      spec:
        automountServiceAccountToken: false
        enableServiceLinks: false
        topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: a-service-whose-name-is-so-long-that-its-children-get-a-hash}
        containers:
        - image: headrace-cpu:VERSION
          terminationMessagePolicy: FallbackToLogsOnError
          command: [headrace]
          args: [serve, --name=a-service-whose-name-is-so-long-that-its-children-get-a-hash, --engine=auto, --gpus=0, --drain-timeout=300, --host=0.0.0.0, --port=8080,
            --cause-file=/dev/termination-log, --link-dir=/mnt/models, --, 's3:///llama']
          env:
          - name: OMP_NUM_THREADS
            valueFrom:
              resourceFieldRef: {resource: limits.cpu}
          - name: STORAGE_CONFIG
            valueFrom:
              secretKeyRef: {name: storage-config, key: store}
          - {name: STORAGE_OVERRIDE_CONFIG, value: '{"region": "eu-west-1"}'}
          - {name: HOME, value: /tmp}
          - {name: XDG_CACHE_HOME, value: /var/cache/headrace}
          ports:
          - {name: replica, containerPort: 8080}
          volumeMounts:
          - {name: headrace-cache, mountPath: /var/cache/headrace}
          - {name: headrace-models, mountPath: /mnt/models}
          - {name: headrace-tmp, mountPath: /tmp}
          - {name: headrace-shm, mountPath: /dev/shm}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
            readOnlyRootFilesystem: true
            runAsNonRoot: true
            seccompProfile: {type: RuntimeDefault}
          startupProbe:
            httpGet: {path: /health, port: replica}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 600
          livenessProbe:
            httpGet: {path: /health, port: replica}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 6
            terminationGracePeriodSeconds: 2
          readinessProbe:
            httpGet: {path: /ready, port: replica}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 3
          lifecycle:
            preStop:
              exec:
                command: [headrace, pre-stop, '8080']
          name: kserve-container
          resources: {}
        volumes:
        - name: headrace-cache
          emptyDir: {}
        - name: headrace-models
          emptyDir: {}
        - name: headrace-tmp
          emptyDir: {}
        - name: headrace-shm
          emptyDir: {medium: Memory}
        terminationGracePeriodSeconds: 330
    revisionHistoryLimit: 1
    strategy:
      type: RollingUpdate
      rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
Service default/a-service-whose-name-is-so-long-that-its-chi-69fc947f-predictor:
  apiVersion: v1
  kind: Service
  metadata:
    name: a-service-whose-name-is-so-long-that-its-chi-69fc947f-predictor
    namespace: default
    labels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: a-service-whose-name-is-so-long-that-its-children-get-a-hash}
  spec: {type: ExternalName, externalName: headrace-gateway.headrace-system.svc.cluster.local}
PodDisruptionBudget default/a-service-whose-name-is-so-long-that-its-chi-69fc947f-predictor:
  apiVersion: policy/v1
  kind: PodDisruptionBudget
  metadata:
    name: a-service-whose-name-is-so-long-that-its-chi-69fc947f-predictor
    namespace: default
    labels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: a-service-whose-name-is-so-long-that-its-children-get-a-hash}
  spec:
    selector:
      matchLabels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: a-service-whose-name-is-so-long-that-its-children-get-a-hash}
    maxUnavailable: 1
    unhealthyPodEvictionPolicy: AlwaysAllow
NetworkPolicy default/a-service-whose-name-is-so-long-that-its-chi-69fc947f-predictor:
  apiVersion: networking.k8s.io/v1
  kind: NetworkPolicy
  metadata:
    name: a-service-whose-name-is-so-long-that-its-chi-69fc947f-predictor
    namespace: default
    labels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: a-service-whose-name-is-so-long-that-its-children-get-a-hash}
  spec:
    podSelector:
      matchLabels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: a-service-whose-name-is-so-long-that-its-children-get-a-hash}
    policyTypes: [Ingress]
    ingress:
    - from:
      - namespaceSelector:
          matchLabels: {kubernetes.io/metadata.name: headrace-system}
        podSelector:
          matchLabels: {app.kubernetes.io/part-of: headrace}
      ports:
      - {port: replica, protocol: TCP}
    - from:
      - podSelector:
          matchLabels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: a-service-whose-name-is-so-long-that-its-children-get-a-hash}
          matchExpressions:
          - {key: headrace.dev/gang, operator: Exists}
Deployment default/keys-predictor-eec57f66:
  apiVersion: apps/v1
  kind: Deployment
  metadata:
    name: keys-predictor-eec57f66
    namespace: default
    labels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: keys, headrace.dev/revision: eec57f66}
  spec:
    replicas: 1
    selector:
      matchLabels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: keys, headrace.dev/revision: eec57f66}
    template:
      metadata:
        labels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: keys, headrace.dev/revision: eec57f66, serving.kserve.io/inferenceservice: keys}
        annotations: {kubectl.kubernetes.io/default-container: kserve-container}
      spec:
        automountServiceAccountToken: false
        enableServiceLinks: false
        topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: keys}
        containers:
        - image: headrace:VERSION
          terminationMessagePolicy: FallbackToLogsOnError
          command: [headrace]
          args: [serve, --name=keys, --engine=synthetic, --gpus=0, --drain-timeout=300, --host=0.0.0.0, --port=8080, --cause-file=/dev/termination-log, --, /mnt/models]
          env:
          - name: OMP_NUM_THREADS
            valueFrom:
              resourceFieldRef: {resource: limits.cpu}
          - {name: HOME, value: /tmp}
          - {name: XDG_CACHE_HOME, value: /tmp/cache}
          ports:
          - {name: replica, containerPort: 8080}
          volumeMounts:
          - {name: headrace-models, mountPath: /mnt/models, readOnly: true, subPath: llama}
          - {name: headrace-tmp, mountPath: /tmp}
          - {name: headrace-shm, mountPath: /dev/shm}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
            readOnlyRootFilesystem: true
            runAsNonRoot: true
            seccompProfile: {type: RuntimeDefault}
          startupProbe:
            httpGet: {path: /health, port: replica}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 600
          livenessProbe:
            httpGet: {path: /health, port: replica}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 6
            terminationGracePeriodSeconds: 2
          readinessProbe:
            httpGet: {path: /ready, port: replica}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 3
          lifecycle:
            preStop:
              exec:
                command: [headrace, pre-stop, '8080']
          name: kserve-container
          resources: {}
        volumes:
        - name: headrace-models
          persistentVolumeClaim: {claimName: weights, readOnly: true}
        - name: headrace-tmp
          emptyDir: {}
        - name: headrace-shm
          emptyDir: {medium: Memory}
        terminationGracePeriodSeconds: 330
    revisionHistoryLimit: 1
    strategy:
      type: RollingUpdate
      rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
Service default/keys-predictor:
  apiVersion: v1
  kind: Service
  metadata:
    name: keys-predictor
    namespace: default
    labels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: keys}
  spec: {type: ExternalName, externalName: headrace-gateway.headrace-system.svc.cluster.local}
PodDisruptionBudget default/keys-predictor:
  apiVersion: policy/v1
  kind: PodDisruptionBudget
  metadata:
    name: keys-predictor
    namespace: default
    labels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: keys}
  spec:
    selector:
      matchLabels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: keys}
    maxUnavailable: 1
    unhealthyPodEvictionPolicy: AlwaysAllow
NetworkPolicy default/keys-predictor:
  apiVersion: networking.k8s.io/v1
  kind: NetworkPolicy
  metadata:
    name: keys-predictor
    namespace: default
    labels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: keys}
  spec:
    podSelector:
      matchLabels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: keys}
    policyTypes: [Ingress]
    ingress:
    - from:
      - namespaceSelector:
          matchLabels: {kubernetes.io/metadata.name: headrace-system}
        podSelector:
          matchLabels: {app.kubernetes.io/part-of: headrace}
      ports:
      - {port: replica, protocol: TCP}
    - from:
      - podSelector:
          matchLabels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: keys}
          matchExpressions:
          - {key: headrace.dev/gang, operator: Exists}
Deployment default/adapters-predictor-4c3e4b1a:
  apiVersion: apps/v1
  kind: Deployment
  metadata:
    name: adapters-predictor-4c3e4b1a
    namespace: default
    labels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: adapters, headrace.dev/revision: 4c3e4b1a}
  spec:
    replicas: 1
    selector:
      matchLabels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: adapters, headrace.dev/revision: 4c3e4b1a}
    template:
      metadata:
        labels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: adapters, headrace.dev/revision: 4c3e4b1a, serving.kserve.io/inferenceservice: adapters}
        annotations: {kubectl.kubernetes.io/default-container: kserve-container}
      spec:
        automountServiceAccountToken: false
        enableServiceLinks: false
        topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: adapters}
        containers:
        - image: headrace-vllm:VERSION
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            limits: {nvidia.com/gpu: '1'}
          command: [headrace]
          args: [serve, --name=adapters, --engine=auto, --gpus=1, --drain-timeout=300, --host=0.0.0.0, --port=8080, --cause-file=/dev/termination-log, --link-dir=/mnt/models/base,
            '--mount=/mnt/models/sql=s3://models/adapters/sql', '--mount=/mnt/adapters/0=s3://models/adapters/support', --, 's3://models/llama', --lora-modules, sql=/mnt/models/sql,
            '{"name": "support", "path": "/mnt/adapters/0"}']
          env:
          - {name: HOME, value: /tmp}
          - {name: XDG_CACHE_HOME, value: /var/cache/headrace}
          ports:
          - {name: replica, containerPort: 8080}
          volumeMounts:
          - {name: headrace-cache, mountPath: /var/cache/headrace}
          - {name: headrace-models, mountPath: /mnt/models/base}
          - {name: headrace-models-1, mountPath: /mnt/models/sql}
          - {name: headrace-models-2, mountPath: /mnt/adapters/0}
          - {name: headrace-tmp, mountPath: /tmp}
          - {name: headrace-shm, mountPath: /dev/shm}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
            readOnlyRootFilesystem: true
            runAsNonRoot: true
            seccompProfile: {type: RuntimeDefault}
          startupProbe:
            httpGet: {path: /health, port: replica}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 600
          livenessProbe:
            httpGet: {path: /health, port: replica}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 6
            terminationGracePeriodSeconds: 2
          readinessProbe:
            httpGet: {path: /ready, port: replica}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 3
          lifecycle:
            preStop:
              exec:
                command: [headrace, pre-stop, '8080']
          name: kserve-container
        tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
        volumes:
        - name: headrace-cache
          emptyDir: {}
        - name: headrace-models
          emptyDir: {}
        - name: headrace-models-1
          emptyDir: {}
        - name: headrace-models-2
          emptyDir: {}
        - name: headrace-tmp
          emptyDir: {}
        - name: headrace-shm
          emptyDir: {medium: Memory}
        terminationGracePeriodSeconds: 330
    revisionHistoryLimit: 1
    strategy:
      type: RollingUpdate
      rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
Service default/adapters-predictor:
  apiVersion: v1
  kind: Service
  metadata:
    name: adapters-predictor
    namespace: default
    labels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: adapters}
  spec: {type: ExternalName, externalName: headrace-gateway.headrace-system.svc.cluster.local}
PodDisruptionBudget default/adapters-predictor:
  apiVersion: policy/v1
  kind: PodDisruptionBudget
  metadata:
    name: adapters-predictor
    namespace: default
    labels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: adapters}
  spec:
    selector:
      matchLabels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: adapters}
    maxUnavailable: 1
    unhealthyPodEvictionPolicy: AlwaysAllow
NetworkPolicy default/adapters-predictor:
  apiVersion: networking.k8s.io/v1
  kind: NetworkPolicy
  metadata:
    name: adapters-predictor
    namespace: default
    labels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: adapters}
  spec:
    podSelector:
      matchLabels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: adapters}
    policyTypes: [Ingress]
    ingress:
    - from:
      - namespaceSelector:
          matchLabels: {kubernetes.io/metadata.name: headrace-system}
        podSelector:
          matchLabels: {app.kubernetes.io/part-of: headrace}
      ports:
      - {port: replica, protocol: TCP}
    - from:
      - podSelector:
          matchLabels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: adapters}
          matchExpressions:
          - {key: headrace.dev/gang, operator: Exists}
Deployment default/custom-predictor-a307059e:
  apiVersion: apps/v1
  kind: Deployment
  metadata:
    name: custom-predictor-a307059e
    namespace: default
    labels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: custom, headrace.dev/revision: a307059e}
  spec:
    replicas: 1
    selector:
      matchLabels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: custom, headrace.dev/revision: a307059e}
    template:
      metadata:
        labels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: custom, headrace.dev/revision: a307059e, serving.kserve.io/inferenceservice: custom}
        annotations: {kubectl.kubernetes.io/default-container: kserve-container}
      spec:
        automountServiceAccountToken: false
        enableServiceLinks: false
        topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: custom}
        containers:
        - terminationMessagePolicy: FallbackToLogsOnError
          image: example/server:1
          args: [--model, /mnt/models]
          env:
          - {name: STORAGE_URI, value: /mnt/models}
          ports:
          - {containerPort: 8000}
          name: kserve-container
          volumeMounts:
          - {name: headrace-cache, mountPath: /var/cache/headrace}
          - {name: headrace-models, mountPath: /mnt/models}
          - {name: headrace-shm, mountPath: /dev/shm}
          lifecycle:
            preStop:
              httpGet: {path: /drained, port: 9080}
          resources: {}
        - {name: log-shipper, image: 'example/shipper:1'}
        initContainers:
        - terminationMessagePolicy: FallbackToLogsOnError
          env:
          - {name: HOME, value: /tmp}
          - {name: XDG_CACHE_HOME, value: /var/cache/headrace}
          envFrom: []
          command: [headrace]
          args: [serve, --name=custom, --engine=auto, --gpus=0, --drain-timeout=300, '--upstream=http://127.0.0.1:8000', --host=0.0.0.0, --port=9080, --cause-file=/dev/termination-log,
            --link-dir=/mnt/models, --, 's3://models/llama']
          ports:
          - {name: replica, containerPort: 9080}
          volumeMounts:
          - {name: headrace-cache, mountPath: /var/cache/headrace}
          - {name: headrace-models, mountPath: /mnt/models}
          - {name: headrace-tmp, mountPath: /tmp}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
            readOnlyRootFilesystem: true
            runAsNonRoot: true
            seccompProfile: {type: RuntimeDefault}
          startupProbe:
            httpGet: {path: /pulled, port: replica}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 86400
          livenessProbe:
            httpGet: {path: /health, port: replica}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 6
            terminationGracePeriodSeconds: 2
          readinessProbe:
            httpGet: {path: /ready, port: replica}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 3
          name: headrace
          image: headrace:VERSION
          restartPolicy: Always
          resources:
            requests: {cpu: 50m, memory: 128Mi}
            limits: {memory: 1Gi}
          lifecycle:
            preStop:
              exec:
                command: [headrace, pre-stop, '9080', --signal]
        volumes:
        - name: headrace-cache
          emptyDir: {}
        - name: headrace-models
          emptyDir: {}
        - name: headrace-tmp
          emptyDir: {}
        - name: headrace-shm
          emptyDir: {medium: Memory}
        terminationGracePeriodSeconds: 330
    revisionHistoryLimit: 1
    strategy:
      type: RollingUpdate
      rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
Service default/custom-predictor:
  apiVersion: v1
  kind: Service
  metadata:
    name: custom-predictor
    namespace: default
    labels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: custom}
  spec: {type: ExternalName, externalName: headrace-gateway.headrace-system.svc.cluster.local}
PodDisruptionBudget default/custom-predictor:
  apiVersion: policy/v1
  kind: PodDisruptionBudget
  metadata:
    name: custom-predictor
    namespace: default
    labels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: custom}
  spec:
    selector:
      matchLabels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: custom}
    maxUnavailable: 1
    unhealthyPodEvictionPolicy: AlwaysAllow
NetworkPolicy default/custom-predictor:
  apiVersion: networking.k8s.io/v1
  kind: NetworkPolicy
  metadata:
    name: custom-predictor
    namespace: default
    labels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: custom}
  spec:
    podSelector:
      matchLabels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: custom}
    policyTypes: [Ingress]
    ingress:
    - from:
      - namespaceSelector:
          matchLabels: {kubernetes.io/metadata.name: headrace-system}
        podSelector:
          matchLabels: {app.kubernetes.io/part-of: headrace}
      ports:
      - {port: replica, protocol: TCP}
    - from:
      - podSelector:
          matchLabels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: custom}
          matchExpressions:
          - {key: headrace.dev/gang, operator: Exists}
Deployment default/runtime-predictor-3e77ebd9:
  apiVersion: apps/v1
  kind: Deployment
  metadata:
    name: runtime-predictor-3e77ebd9
    namespace: default
    labels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: runtime, headrace.dev/revision: 3e77ebd9}
  spec:
    replicas: 1
    selector:
      matchLabels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: runtime, headrace.dev/revision: 3e77ebd9}
    template:
      metadata:
        labels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: runtime, headrace.dev/revision: 3e77ebd9, serving.kserve.io/inferenceservice: runtime}
        annotations: {kubectl.kubernetes.io/default-container: kserve-container}
      spec:
        automountServiceAccountToken: false
        enableServiceLinks: false
        topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: runtime}
        containers:
        - terminationMessagePolicy: FallbackToLogsOnError
          image: example/vllm:1
          args: [--model=/mnt/models, --served-model-name=runtime, --port=8080]
          name: kserve-container
          env: []
          volumeMounts:
          - {name: headrace-cache, mountPath: /var/cache/headrace}
          - {name: headrace-models, mountPath: /mnt/models}
          - {name: headrace-shm, mountPath: /dev/shm}
          lifecycle:
            preStop:
              httpGet: {path: /drained, port: 9080}
          resources: {}
        initContainers:
        - terminationMessagePolicy: FallbackToLogsOnError
          env:
          - {name: HOME, value: /tmp}
          - {name: XDG_CACHE_HOME, value: /var/cache/headrace}
          envFrom: []
          command: [headrace]
          args: [serve, --name=runtime, --engine=auto, --gpus=0, --drain-timeout=300, '--upstream=http://127.0.0.1:8080', --host=0.0.0.0, --port=9080, --cause-file=/dev/termination-log,
            --link-dir=/mnt/models, --, 's3://models/llama']
          ports:
          - {name: replica, containerPort: 9080}
          volumeMounts:
          - {name: headrace-cache, mountPath: /var/cache/headrace}
          - {name: headrace-models, mountPath: /mnt/models}
          - {name: headrace-tmp, mountPath: /tmp}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
            readOnlyRootFilesystem: true
            runAsNonRoot: true
            seccompProfile: {type: RuntimeDefault}
          startupProbe:
            httpGet: {path: /pulled, port: replica}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 86400
          livenessProbe:
            httpGet: {path: /health, port: replica}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 6
            terminationGracePeriodSeconds: 2
          readinessProbe:
            httpGet: {path: /ready, port: replica}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 3
          name: headrace
          image: headrace:VERSION
          restartPolicy: Always
          resources:
            requests: {cpu: 50m, memory: 128Mi}
            limits: {memory: 1Gi}
          lifecycle:
            preStop:
              exec:
                command: [headrace, pre-stop, '9080', --signal]
        volumes:
        - name: headrace-cache
          emptyDir: {}
        - name: headrace-models
          emptyDir: {}
        - name: headrace-tmp
          emptyDir: {}
        - name: headrace-shm
          emptyDir: {medium: Memory}
        terminationGracePeriodSeconds: 330
    revisionHistoryLimit: 1
    strategy:
      type: RollingUpdate
      rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
Service default/runtime-predictor:
  apiVersion: v1
  kind: Service
  metadata:
    name: runtime-predictor
    namespace: default
    labels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: runtime}
  spec: {type: ExternalName, externalName: headrace-gateway.headrace-system.svc.cluster.local}
PodDisruptionBudget default/runtime-predictor:
  apiVersion: policy/v1
  kind: PodDisruptionBudget
  metadata:
    name: runtime-predictor
    namespace: default
    labels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: runtime}
  spec:
    selector:
      matchLabels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: runtime}
    maxUnavailable: 1
    unhealthyPodEvictionPolicy: AlwaysAllow
NetworkPolicy default/runtime-predictor:
  apiVersion: networking.k8s.io/v1
  kind: NetworkPolicy
  metadata:
    name: runtime-predictor
    namespace: default
    labels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: runtime}
  spec:
    podSelector:
      matchLabels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: runtime}
    policyTypes: [Ingress]
    ingress:
    - from:
      - namespaceSelector:
          matchLabels: {kubernetes.io/metadata.name: headrace-system}
        podSelector:
          matchLabels: {app.kubernetes.io/part-of: headrace}
      ports:
      - {port: replica, protocol: TCP}
    - from:
      - podSelector:
          matchLabels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: runtime}
          matchExpressions:
          - {key: headrace.dev/gang, operator: Exists}
Service default/multi-node-predictor-c92de593:
  apiVersion: v1
  kind: Service
  metadata:
    name: multi-node-predictor-c92de593
    namespace: default
    labels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: multi-node, headrace.dev/revision: c92de593}
  spec:
    clusterIP: None
    publishNotReadyAddresses: true
    selector: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: multi-node, headrace.dev/revision: c92de593}
StatefulSet default/multi-node-c92de593-0:
  apiVersion: apps/v1
  kind: StatefulSet
  metadata:
    name: multi-node-c92de593-0
    namespace: default
    labels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: multi-node, headrace.dev/revision: c92de593, headrace.dev/gang: multi-node-c92de593-0}
  spec:
    replicas: 2
    serviceName: multi-node-predictor-c92de593
    podManagementPolicy: Parallel
    updateStrategy: {type: OnDelete}
    selector:
      matchLabels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: multi-node, headrace.dev/revision: c92de593, headrace.dev/gang: multi-node-c92de593-0}
    template:
      metadata:
        labels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: multi-node, headrace.dev/revision: c92de593, serving.kserve.io/inferenceservice: multi-node,
          headrace.dev/gang: multi-node-c92de593-0}
        annotations: {kubectl.kubernetes.io/default-container: kserve-container, headrace.dev/fabric: CoreWeave InfiniBand}
      spec:
        automountServiceAccountToken: false
        enableServiceLinks: false
        topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: multi-node}
        containers:
        - image: headrace-vllm:VERSION
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            limits: {nvidia.com/gpu: '8', rdma/ib: '1'}
            requests: {rdma/ib: '1'}
          command: [headrace]
          args: [serve, --name=multi-node, --engine=vllm, --gpus=8, --drain-timeout=300, --gang, --host=0.0.0.0, --port=8080, --cause-file=/dev/termination-log, --link-dir=/mnt/models,
            --, 's3://models/llama-405b', --tensor-parallel-size=8, --pipeline-parallel-size=2]
          env:
          - name: HEADRACE_RANK
            valueFrom:
              fieldRef: {fieldPath: 'metadata.labels[''apps.kubernetes.io/pod-index'']'}
          - {name: HEADRACE_HOSTS, value: 'multi-node-c92de593-0-0.multi-node-predictor-c92de593,multi-node-c92de593-0-1.multi-node-predictor-c92de593'}
          - {name: NCCL_SOCKET_IFNAME, value: eth0}
          - {name: NCCL_IB_HCA, value: ibp}
          - {name: UCX_TLS, value: tcp}
          - {name: UCX_NET_DEVICES, value: eth0}
          - {name: HOME, value: /tmp}
          - {name: XDG_CACHE_HOME, value: /var/cache/headrace}
          - name: VLLM_HOST_IP
            valueFrom:
              fieldRef: {fieldPath: status.podIP}
          ports:
          - {name: replica, containerPort: 8080}
          volumeMounts:
          - {name: headrace-cache, mountPath: /var/cache/headrace}
          - {name: headrace-models, mountPath: /mnt/models}
          - {name: headrace-tmp, mountPath: /tmp}
          - {name: headrace-shm, mountPath: /dev/shm}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
              add: [IPC_LOCK]
            readOnlyRootFilesystem: true
            runAsNonRoot: true
            seccompProfile: {type: RuntimeDefault}
          startupProbe:
            httpGet: {path: /health, port: replica}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 600
          livenessProbe:
            httpGet: {path: /health, port: replica}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 6
            terminationGracePeriodSeconds: 2
          readinessProbe:
            httpGet: {path: /ready, port: replica}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 3
          lifecycle:
            preStop:
              exec:
                command: [headrace, pre-stop, '8080']
          name: kserve-container
        tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
        volumes:
        - name: headrace-cache
          emptyDir: {}
        - name: headrace-models
          emptyDir: {}
        - name: headrace-tmp
          emptyDir: {}
        - name: headrace-shm
          emptyDir: {medium: Memory}
        terminationGracePeriodSeconds: 330
Service default/multi-node-predictor:
  apiVersion: v1
  kind: Service
  metadata:
    name: multi-node-predictor
    namespace: default
    labels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: multi-node}
  spec: {type: ExternalName, externalName: headrace-gateway.headrace-system.svc.cluster.local}
PodDisruptionBudget default/multi-node-predictor:
  apiVersion: policy/v1
  kind: PodDisruptionBudget
  metadata:
    name: multi-node-predictor
    namespace: default
    labels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: multi-node}
  spec:
    selector:
      matchLabels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: multi-node}
    maxUnavailable: 1
    unhealthyPodEvictionPolicy: AlwaysAllow
NetworkPolicy default/multi-node-predictor:
  apiVersion: networking.k8s.io/v1
  kind: NetworkPolicy
  metadata:
    name: multi-node-predictor
    namespace: default
    labels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: multi-node}
  spec:
    podSelector:
      matchLabels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: multi-node}
    policyTypes: [Ingress]
    ingress:
    - from:
      - namespaceSelector:
          matchLabels: {kubernetes.io/metadata.name: headrace-system}
        podSelector:
          matchLabels: {app.kubernetes.io/part-of: headrace}
      ports:
      - {port: replica, protocol: TCP}
    - from:
      - podSelector:
          matchLabels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: multi-node}
          matchExpressions:
          - {key: headrace.dev/gang, operator: Exists}
Service default/tpu-predictor-eaf18bc9:
  apiVersion: v1
  kind: Service
  metadata:
    name: tpu-predictor-eaf18bc9
    namespace: default
    labels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: tpu, headrace.dev/revision: eaf18bc9}
  spec:
    clusterIP: None
    publishNotReadyAddresses: true
    selector: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: tpu, headrace.dev/revision: eaf18bc9}
StatefulSet default/tpu-eaf18bc9-0:
  apiVersion: apps/v1
  kind: StatefulSet
  metadata:
    name: tpu-eaf18bc9-0
    namespace: default
    labels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: tpu, headrace.dev/revision: eaf18bc9, headrace.dev/gang: tpu-eaf18bc9-0}
  spec:
    replicas: 4
    serviceName: tpu-predictor-eaf18bc9
    podManagementPolicy: Parallel
    updateStrategy: {type: OnDelete}
    selector:
      matchLabels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: tpu, headrace.dev/revision: eaf18bc9, headrace.dev/gang: tpu-eaf18bc9-0}
    template:
      metadata:
        labels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: tpu, headrace.dev/revision: eaf18bc9, serving.kserve.io/inferenceservice: tpu, headrace.dev/gang: tpu-eaf18bc9-0}
        annotations: {kubectl.kubernetes.io/default-container: kserve-container}
      spec:
        automountServiceAccountToken: false
        enableServiceLinks: false
        nodeSelector: {cloud.google.com/gke-tpu-accelerator: tpu-v5-lite-podslice, cloud.google.com/gke-tpu-topology: 4x4}
        topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: tpu}
        containers:
        - image: headrace-vllm:VERSION
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            limits: {google.com/tpu: '4'}
          command: [headrace]
          args: [serve, --name=tpu, --engine=vllm, --gpus=4, --drain-timeout=300, --gang, --host=0.0.0.0, --port=8080, --cause-file=/dev/termination-log, --link-dir=/mnt/models,
            --, 's3://models/llama', --tensor-parallel-size=16, --pipeline-parallel-size=1]
          env:
          - name: HEADRACE_RANK
            valueFrom:
              fieldRef: {fieldPath: 'metadata.labels[''apps.kubernetes.io/pod-index'']'}
          - {name: HEADRACE_HOSTS, value: 'tpu-eaf18bc9-0-0.tpu-predictor-eaf18bc9,tpu-eaf18bc9-0-1.tpu-predictor-eaf18bc9,tpu-eaf18bc9-0-2.tpu-predictor-eaf18bc9,tpu-eaf18bc9-0-3.tpu-predictor-eaf18bc9'}
          - {name: TPU_WORKER_ID, value: $(HEADRACE_RANK)}
          - {name: TPU_WORKER_HOSTNAMES, value: 'tpu-eaf18bc9-0-0.tpu-predictor-eaf18bc9,tpu-eaf18bc9-0-1.tpu-predictor-eaf18bc9,tpu-eaf18bc9-0-2.tpu-predictor-eaf18bc9,tpu-eaf18bc9-0-3.tpu-predictor-eaf18bc9'}
          - {name: TPU_NAME, value: tpu-eaf18bc9-0}
          - {name: HOME, value: /tmp}
          - {name: XDG_CACHE_HOME, value: /var/cache/headrace}
          - name: VLLM_HOST_IP
            valueFrom:
              fieldRef: {fieldPath: status.podIP}
          ports:
          - {name: replica, containerPort: 8080}
          volumeMounts:
          - {name: headrace-cache, mountPath: /var/cache/headrace}
          - {name: headrace-models, mountPath: /mnt/models}
          - {name: headrace-tmp, mountPath: /tmp}
          - {name: headrace-shm, mountPath: /dev/shm}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
            readOnlyRootFilesystem: true
            runAsNonRoot: true
            seccompProfile: {type: RuntimeDefault}
          startupProbe:
            httpGet: {path: /health, port: replica}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 600
          livenessProbe:
            httpGet: {path: /health, port: replica}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 6
            terminationGracePeriodSeconds: 2
          readinessProbe:
            httpGet: {path: /ready, port: replica}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 3
          lifecycle:
            preStop:
              exec:
                command: [headrace, pre-stop, '8080']
          name: kserve-container
        tolerations:
        - {key: google.com/tpu, operator: Exists, effect: NoSchedule}
        volumes:
        - name: headrace-cache
          emptyDir: {}
        - name: headrace-models
          emptyDir: {}
        - name: headrace-tmp
          emptyDir: {}
        - name: headrace-shm
          emptyDir: {medium: Memory}
        terminationGracePeriodSeconds: 330
        affinity:
          podAffinity:
            requiredDuringSchedulingIgnoredDuringExecution:
            - labelSelector:
                matchLabels: {headrace.dev/gang: tpu-eaf18bc9-0}
              topologyKey: cloud.google.com/gke-nodepool
Service default/tpu-predictor:
  apiVersion: v1
  kind: Service
  metadata:
    name: tpu-predictor
    namespace: default
    labels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: tpu}
  spec: {type: ExternalName, externalName: headrace-gateway.headrace-system.svc.cluster.local}
PodDisruptionBudget default/tpu-predictor:
  apiVersion: policy/v1
  kind: PodDisruptionBudget
  metadata:
    name: tpu-predictor
    namespace: default
    labels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: tpu}
  spec:
    selector:
      matchLabels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: tpu}
    maxUnavailable: 1
    unhealthyPodEvictionPolicy: AlwaysAllow
NetworkPolicy default/tpu-predictor:
  apiVersion: networking.k8s.io/v1
  kind: NetworkPolicy
  metadata:
    name: tpu-predictor
    namespace: default
    labels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: tpu}
  spec:
    podSelector:
      matchLabels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: tpu}
    policyTypes: [Ingress]
    ingress:
    - from:
      - namespaceSelector:
          matchLabels: {kubernetes.io/metadata.name: headrace-system}
        podSelector:
          matchLabels: {app.kubernetes.io/part-of: headrace}
      ports:
      - {port: replica, protocol: TCP}
    - from:
      - podSelector:
          matchLabels: {app.kubernetes.io/managed-by: headrace, headrace.dev/service: tpu}
          matchExpressions:
          - {key: headrace.dev/gang, operator: Exists}

# Recorded from e0fbdc6. Do not edit.
stored:
- apiVersion: apiextensions.k8s.io/v1
  kind: CustomResourceDefinition
  metadata:
    name: inferenceservices.serving.kserve.io
    labels: {app.kubernetes.io/part-of: headrace}
- apiVersion: v1
  kind: ConfigMap
  metadata:
    name: headrace-settings
    namespace: headrace-system
    labels: {app.kubernetes.io/part-of: headrace}
  data: {settings.yaml: "version: 1\nimage: registry.example/headrace:1\ncpuImage: registry.example/headrace-cpu:1\nvllmImage: registry.example/headrace-vllm:1\n\
      externalUrl: https://llm.example\nclusterDomain: cluster.example\ntolerations:\n- key: gpu\n  operator: Equal\n  value: 'true'\n  effect: NoSchedule\nnodeSelector:\n\
      \  pool: gpu\nserviceAccount: models\npullSecrets:\n- registry\nenv:\n  A: b\nnodeCache: /var/cache/models\nbareNameNamespaces:\n- team\n"}
- apiVersion: apps/v1
  kind: Deployment
  metadata:
    name: headrace-autoscaler
    namespace: headrace-system
    labels: {app.kubernetes.io/part-of: headrace}
- apiVersion: apps/v1
  kind: Deployment
  metadata:
    name: headrace-gateway
    namespace: headrace-system
    labels: {app.kubernetes.io/part-of: headrace}
- apiVersion: apps/v1
  kind: Deployment
  metadata:
    name: headrace-jobs
    namespace: headrace-system
    labels: {app.kubernetes.io/part-of: headrace}
upgraded:
  Namespace /headrace-system: {}
  CustomResourceDefinition /inferenceservices.serving.kserve.io:
    names:
      kind: InferenceService
      plural: inferenceservices
      shortNames: [isvc]
    scope: Namespaced
    versions:
      v1beta1:
        apiVersion: {}
        kind: {}
        metadata: {}
        spec:
          predictor:
            activeDeadlineSeconds: {}
            affinity:
              '*': {}
            automountServiceAccountToken: {}
            dnsConfig:
              '*': {}
            dnsPolicy: {}
            enableServiceLinks: {}
            hostAliases: {}
            hostIPC: {}
            hostNetwork: {}
            hostPID: {}
            hostUsers: {}
            hostname: {}
            imagePullSecrets: {}
            initContainers: {}
            nodeName: {}
            nodeSelector: {}
            os:
              '*': {}
            overhead:
              '*': {}
            preemptionPolicy: {}
            priority: {}
            priorityClassName: {}
            readinessGates: {}
            resourceClaims: {}
            restartPolicy: {}
            runtimeClassName: {}
            schedulerName: {}
            schedulingGates: {}
            securityContext:
              '*': {}
            serviceAccount: {}
            serviceAccountName: {}
            shareProcessNamespace: {}
            subdomain: {}
            terminationGracePeriodSeconds: {}
            tolerations: {}
            topologySpreadConstraints: {}
            volumes: {}
            minReplicas: {}
            maxReplicas: {}
            scaleTarget: {}
            scaleMetric: {}
            containerConcurrency: {}
            timeout: {}
            canaryTrafficPercent: {}
            model:
              name: {}
              image: {}
              imagePullPolicy: {}
              command: {}
              args: {}
              workingDir: {}
              env: {}
              envFrom: {}
              ports: {}
              resources:
                limits: {}
                requests: {}
                claims: {}
              resizePolicy: {}
              restartPolicy: {}
              volumeMounts: {}
              volumeDevices: {}
              startupProbe:
                '*': {}
              readinessProbe:
                '*': {}
              livenessProbe:
                '*': {}
              lifecycle:
                '*': {}
              securityContext:
                '*': {}
              terminationMessagePath: {}
              terminationMessagePolicy: {}
              stdin: {}
              stdinOnce: {}
              tty: {}
              modelFormat:
                name: {}
                version: {}
              storageUri: {}
              storage:
                key: {}
                path: {}
                schemaPath: {}
                parameters: {}
              runtime: {}
              runtimeVersion: {}
              protocolVersion: {}
              confidential:
                '*': {}
            huggingface:
              name: {}
              image: {}
              imagePullPolicy: {}
              command: {}
              args: {}
              workingDir: {}
              env: {}
              envFrom: {}
              ports: {}
              resources:
                limits: {}
                requests: {}
                claims: {}
              resizePolicy: {}
              restartPolicy: {}
              volumeMounts: {}
              volumeDevices: {}
              startupProbe:
                '*': {}
              readinessProbe:
                '*': {}
              livenessProbe:
                '*': {}
              lifecycle:
                '*': {}
              securityContext:
                '*': {}
              terminationMessagePath: {}
              terminationMessagePolicy: {}
              stdin: {}
              stdinOnce: {}
              tty: {}
              modelFormat:
                name: {}
                version: {}
              storageUri: {}
              storage:
                key: {}
                path: {}
                schemaPath: {}
                parameters: {}
              runtime: {}
              runtimeVersion: {}
              protocolVersion: {}
              confidential:
                '*': {}
            pytorch:
              name: {}
              image: {}
              imagePullPolicy: {}
              command: {}
              args: {}
              workingDir: {}
              env: {}
              envFrom: {}
              ports: {}
              resources:
                limits: {}
                requests: {}
                claims: {}
              resizePolicy: {}
              restartPolicy: {}
              volumeMounts: {}
              volumeDevices: {}
              startupProbe:
                '*': {}
              readinessProbe:
                '*': {}
              livenessProbe:
                '*': {}
              lifecycle:
                '*': {}
              securityContext:
                '*': {}
              terminationMessagePath: {}
              terminationMessagePolicy: {}
              stdin: {}
              stdinOnce: {}
              tty: {}
              modelFormat:
                name: {}
                version: {}
              storageUri: {}
              storage:
                key: {}
                path: {}
                schemaPath: {}
                parameters: {}
              runtime: {}
              runtimeVersion: {}
              protocolVersion: {}
              confidential:
                '*': {}
            containers: {}
            storageUris: {}
            autoScaling:
              '*': {}
            labels: {}
            annotations: {}
            name: {}
            scaleMetricType: {}
            deploymentStrategy:
              '*': {}
            storageContainerName: {}
            workerSpec:
              '*': {}
            logger:
              '*': {}
            batcher:
              '*': {}
            lightgbm:
              '*': {}
            onnx:
              '*': {}
            paddle:
              '*': {}
            pmml:
              '*': {}
            sklearn:
              '*': {}
            tensorflow:
              '*': {}
            triton:
              '*': {}
            xgboost:
              '*': {}
          transformer:
            '*': {}
          explainer:
            '*': {}
          canary: {}
        status:
          '*': {}
  ServiceAccount headrace-system/headrace-autoscaler: {}
  ClusterRole /headrace-autoscaler: {}
  ClusterRoleBinding /headrace-autoscaler: {}
  Role headrace-system/headrace-autoscaler: {}
  RoleBinding headrace-system/headrace-autoscaler: {}
  PriorityClass /headrace-training: {}
  ConfigMap headrace-system/headrace-settings:
    settings.yaml:
      version: 1
      image: registry.example/headrace:1
      cpuImage: registry.example/headrace-cpu:1
      vllmImage: registry.example/headrace-vllm:1
      externalUrl: https://llm.example
      clusterDomain: cluster.example
      tolerations:
      - {key: gpu, operator: Equal, value: 'true', effect: NoSchedule}
      nodeSelector: {pool: gpu}
      serviceAccount: models
      pullSecrets: [registry]
      env: {A: b}
      nodeCache: /var/cache/models
      bareNameNamespaces: [team]
  Deployment headrace-system/headrace-autoscaler:
    selector:
      matchLabels: {app.kubernetes.io/name: headrace-autoscaler}
  Service headrace-system/headrace-autoscaler:
    selector: {app.kubernetes.io/name: headrace-autoscaler}
    ports:
    - {name: admin, port: 8081, targetPort: admin}
  PodDisruptionBudget headrace-system/headrace-autoscaler: {}
  Deployment headrace-system/headrace-gateway:
    selector:
      matchLabels: {app.kubernetes.io/name: headrace-gateway}
  Service headrace-system/headrace-gateway:
    selector: {app.kubernetes.io/name: headrace-gateway}
    ports:
    - {name: http, port: 80, targetPort: http}
  PodDisruptionBudget headrace-system/headrace-gateway: {}
  NetworkPolicy headrace-system/headrace: {}
  ServiceAccount headrace-system/headrace-jobs: {}
  ClusterRole /headrace-jobs: {}
  ClusterRoleBinding /headrace-jobs: {}
  Deployment headrace-system/headrace-jobs:
    selector:
      matchLabels: {app.kubernetes.io/name: headrace-jobs}

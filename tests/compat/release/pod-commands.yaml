# Recorded from e0fbdc6. Do not edit.
- line: [autoscaler, --host=0.0.0.0, --port=8081, --group=serving.kserve.io]
  values: {--host: 0.0.0.0, --port: 8081, --group: serving.kserve.io, --engine: auto}
- line: [gateway, --host=0.0.0.0, '--autoscaler-url=http://headrace-autoscaler.headrace-system:8081', --linger=30]
  values: {--autoscaler-url: 'http://headrace-autoscaler.headrace-system:8081', --host: 0.0.0.0, --port: 8080, --admin-port: 8082, --max-queue: 1000, --linger: 30}
- line: [job, controller]
  values: {}
- line: [pre-stop, '8080']
  values: {argument 1: 8080}
- line: [pre-stop, '9080', --signal]
  values: {argument 1: 9080, --signal: true}
- line: [serve, --name=a-service-whose-name-is-so-long-that-its-children-get-a-hash, --engine=auto, --gpus=0, --drain-timeout=300, --host=0.0.0.0, --port=8080, --cause-file=/dev/termination-log,
    --link-dir=/mnt/models, --, 's3:///llama']
  values: {argument 1: 's3:///llama', --name: a-service-whose-name-is-so-long-that-its-children-get-a-hash, --host: 0.0.0.0, --port: 8080, --engine: auto, --drain-timeout: 300.0,
    --hang-timeout: 180.0, --link-dir: /mnt/models, --cause-file: /dev/termination-log}
- line: [serve, --name=adapters, --engine=auto, --gpus=1, --drain-timeout=300, --host=0.0.0.0, --port=8080, --cause-file=/dev/termination-log, --link-dir=/mnt/models/base,
    '--mount=/mnt/models/sql=s3://models/adapters/sql', '--mount=/mnt/adapters/0=s3://models/adapters/support', --, 's3://models/llama', --lora-modules, sql=/mnt/models/sql,
    '{"name": "support", "path": "/mnt/adapters/0"}']
  values:
    argument 1: s3://models/llama
    argument 2: [--lora-modules, sql=/mnt/models/sql, '{"name": "support", "path": "/mnt/adapters/0"}']
    --name: adapters
    --host: 0.0.0.0
    --port: 8080
    --engine: auto
    --gpus: 1
    --drain-timeout: 300.0
    --hang-timeout: 180.0
    --link-dir: /mnt/models/base
    --mount: ['/mnt/models/sql=s3://models/adapters/sql', '/mnt/adapters/0=s3://models/adapters/support']
    --cause-file: /dev/termination-log
- line: [serve, --name=custom, --engine=auto, --gpus=0, --drain-timeout=300, '--upstream=http://127.0.0.1:8000', --host=0.0.0.0, --port=9080, --cause-file=/dev/termination-log,
    --link-dir=/mnt/models, --, 's3://models/llama']
  values: {argument 1: 's3://models/llama', --name: custom, --host: 0.0.0.0, --port: 9080, --engine: auto, --drain-timeout: 300.0, --hang-timeout: 180.0, --upstream: 'http://127.0.0.1:8000',
    --link-dir: /mnt/models, --cause-file: /dev/termination-log}
- line: [serve, --name=keys, --engine=synthetic, --gpus=0, --drain-timeout=300, --host=0.0.0.0, --port=8080, --cause-file=/dev/termination-log, --, /mnt/models]
  values: {argument 1: /mnt/models, --name: keys, --host: 0.0.0.0, --port: 8080, --engine: synthetic, --drain-timeout: 300.0, --hang-timeout: 180.0, --cause-file: /dev/termination-log}
- line: [serve, --name=llama, --engine=auto, --gpus=2, --drain-timeout=120, --host=0.0.0.0, --port=8080, --cause-file=/dev/termination-log, --link-dir=/mnt/models,
    --max-concurrency=12, --subfolder=v2, --, 's3://models/llama/', --max-model-len, '4096']
  values:
    argument 1: s3://models/llama/
    argument 2: [--max-model-len, '4096']
    --name: llama
    --host: 0.0.0.0
    --port: 8080
    --engine: auto
    --gpus: 2
    --max-concurrency: 12
    --drain-timeout: 120.0
    --hang-timeout: 180.0
    --link-dir: /mnt/models
    --subfolder: v2
    --cause-file: /dev/termination-log
- line: [serve, --name=multi-node, --engine=vllm, --gpus=8, --drain-timeout=300, --gang, --host=0.0.0.0, --port=8080, --cause-file=/dev/termination-log, --link-dir=/mnt/models,
    --, 's3://models/llama-405b', --tensor-parallel-size=8, --pipeline-parallel-size=2]
  values:
    argument 1: s3://models/llama-405b
    argument 2: [--tensor-parallel-size=8, --pipeline-parallel-size=2]
    --name: multi-node
    --host: 0.0.0.0
    --port: 8080
    --engine: vllm
    --gpus: 8
    --drain-timeout: 300.0
    --hang-timeout: 180.0
    --link-dir: /mnt/models
    --cause-file: /dev/termination-log
    --gang: true
    --no-gang: true
- line: [serve, --name=plain, --engine=auto, --gpus=0, --drain-timeout=300, --host=0.0.0.0, --port=8080, --cause-file=/dev/termination-log, --link-dir=/mnt/models,
    --, 'hf://owner/model:v2']
  values: {argument 1: 'hf://owner/model:v2', --name: plain, --host: 0.0.0.0, --port: 8080, --engine: auto, --drain-timeout: 300.0, --hang-timeout: 180.0, --link-dir: /mnt/models,
    --cause-file: /dev/termination-log}
- line: [serve, --name=runtime, --engine=auto, --gpus=0, --drain-timeout=300, '--upstream=http://127.0.0.1:8080', --host=0.0.0.0, --port=9080, --cause-file=/dev/termination-log,
    --link-dir=/mnt/models, --, 's3://models/llama']
  values: {argument 1: 's3://models/llama', --name: runtime, --host: 0.0.0.0, --port: 9080, --engine: auto, --drain-timeout: 300.0, --hang-timeout: 180.0, --upstream: 'http://127.0.0.1:8080',
    --link-dir: /mnt/models, --cause-file: /dev/termination-log}
- line: [serve, --name=tpu, --engine=vllm, --gpus=4, --drain-timeout=300, --gang, --host=0.0.0.0, --port=8080, --cause-file=/dev/termination-log, --link-dir=/mnt/models,
    --, 's3://models/llama', --tensor-parallel-size=16, --pipeline-parallel-size=1]
  values:
    argument 1: s3://models/llama
    argument 2: [--tensor-parallel-size=16, --pipeline-parallel-size=1]
    --name: tpu
    --host: 0.0.0.0
    --port: 8080
    --engine: vllm
    --gpus: 4
    --drain-timeout: 300.0
    --hang-timeout: 180.0
    --link-dir: /mnt/models
    --cause-file: /dev/termination-log
    --gang: true
    --no-gang: true

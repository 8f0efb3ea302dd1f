# Recorded from e0fbdc6. Do not edit.
headrace:
  parameters:
    --version: {type: bool, default: false}
    --install-completion: {type: bool, default: null}
    --show-completion: {type: bool, default: null}
  required: []
  ranges: {}
headrace init:
  parameters:
    argument 1: {type: str, default: ''}
    --weights: {type: str, default: 'hf://HuggingFaceTB/SmolLM2-135M-Instruct'}
    --name: {type: str, default: ''}
    --gpus: {type: int, default: 0}
    --min-replicas: {type: int, default: 1}
    --max-replicas: {type: int, default: null}
    --target: {type: int, default: null}
  required: []
  ranges:
    --gpus: [0, null]
    --min-replicas: [0, null]
    --max-replicas: [1, null]
    --target: [1, null]
headrace up:
  parameters:
    argument 1: {type: Path, default: null, repeatable: true}
    --host: {type: str, default: 127.0.0.1}
    --port: {type: int, default: 8080}
    --admin-port: {type: int, default: 8081}
    --engine:
      choices: [auto, vllm, transformers, synthetic]
      default: auto
    --max-queue: {type: int, default: 1000}
    --spares: {type: int, default: 2}
  required: []
  ranges:
    --port: [0, 65535]
    --admin-port: [0, 65535]
    --max-queue: [0, null]
    --spares: [0, null]
headrace check:
  parameters:
    argument 1: {type: Path, repeatable: true}
    --json: {type: bool, default: false}
  required: [argument 1]
  ranges: {}
headrace status:
  parameters:
    --url: {type: str, default: null}
    --context: {type: str, default: null}
    --json: {type: bool, default: false}
  required: []
  ranges: {}
headrace logs:
  parameters:
    argument 1: {type: str, default: ''}
    --follow: {type: bool, default: false}
    -f: {type: bool, default: false}
    --previous: {type: bool, default: false}
    -p: {type: bool, default: false}
    --tail: {type: int, default: 200}
    --url: {type: str, default: null}
    --context: {type: str, default: null}
  required: []
  ranges:
    --tail: [0, null]
headrace chat:
  parameters:
    argument 1: {type: str, default: null}
    --url: {type: str, default: null}
    --context: {type: str, default: null}
    --model: {type: str, default: null}
    --api-key: {type: str, default: '', variable: HEADRACE_API_KEY}
    --system: {type: str, default: null}
    --max-tokens: {type: int, default: null}
  required: []
  ranges:
    --max-tokens: [1, null]
headrace install:
  parameters:
    --dry-run: {type: bool, default: false}
    --wait: {type: bool, default: true}
    --no-wait: {type: bool, default: true, negates: true}
    --timeout: {type: float, default: 300}
    --group:
      choices: [serving.kserve.io, headrace.dev]
      default: null
    --context: {type: str, default: null}
    --registry: {type: str, default: null}
    --tag: {type: str, default: null}
    --image: {type: str, default: null}
    --cpu-image: {type: str, default: null}
    --vllm-image: {type: str, default: null}
    --external-url: {type: str, default: null}
    --toleration: {type: str, default: null, repeatable: true}
    --node-selector: {type: str, default: null, repeatable: true}
    --service-account: {type: str, default: null}
    --env: {type: str, default: null, repeatable: true}
    --pull-secret: {type: str, default: null, repeatable: true}
    --node-cache: {type: str, default: null}
    --bare-names: {type: str, default: null, repeatable: true}
    --cluster-domain: {type: str, default: null}
    --job-controller: {type: bool, default: null}
    --no-job-controller: {type: bool, default: null, negates: true}
  required: []
  ranges:
    --timeout: [1, null]
headrace uninstall:
  parameters:
    --yes: {type: bool, default: false}
    -y: {type: bool, default: false}
    --dry-run: {type: bool, default: false}
    --timeout: {type: float, default: 300}
    --context: {type: str, default: null}
  required: []
  ranges:
    --timeout: [1, null]
headrace apply:
  parameters:
    argument 1: {type: Path, repeatable: true}
    --context: {type: str, default: null}
  required: [argument 1]
  ranges: {}
headrace render:
  parameters:
    argument 1: {type: Path, repeatable: true}
  required: [argument 1]
  ranges: {}
headrace load:
  parameters:
    argument 1: {type: str}
    --model: {type: str}
    --steps: {type: str, default: null}
    --trace: {type: Path, default: null}
    --concurrency: {type: int, default: null}
    --duration: {type: str, default: 30s}
    --sweep: {type: bool, default: false}
    --profile: {type: Path, default: profile.json}
    --admin-url: {type: str, default: null}
    --chat: {type: bool, default: true}
    --completions: {type: bool, default: true, negates: true}
    --ignore-eos: {type: bool, default: true}
    --no-ignore-eos: {type: bool, default: true, negates: true}
    --api-key: {type: str, default: '', variable: HEADRACE_API_KEY}
    --timeout: {type: str, default: 10m}
    --repeat: {type: int, default: 1}
    --rate-scale: {type: float, default: 1}
    --time-scale: {type: float, default: 1}
    --prompt-tokens: {type: int, default: 256}
    --output-tokens: {type: int, default: 128}
    --spread: {type: float, default: 0}
    --seed: {type: int, default: 0}
    --slo-ttft: {type: str, default: null}
    --slo-tpot: {type: str, default: null}
    --slo-e2e: {type: str, default: null}
    --slo-percent: {type: float, default: null}
    --report: {type: Path, default: null}
    --records: {type: Path, default: null}
    --json: {type: bool, default: false}
  required: [argument 1, --model]
  ranges:
    --concurrency: [1, 20000]
    --repeat: [1, 100000]
    --rate-scale: [0, null]
    --time-scale: [0, null]
    --prompt-tokens: [1, 10000000]
    --output-tokens: [1, 10000000]
    --spread: [0, 2]
    --slo-percent: [1, 100]
headrace simulate:
  parameters:
    argument 1: {type: Path}
    --steps: {type: str, default: null}
    --trace: {type: Path, default: null}
    --policy: {type: str, default: null, repeatable: true}
    --cold-start: {type: str, default: null}
    --profile: {type: str, default: null}
    --service: {type: str, default: null}
    --initial-replicas: {type: int, default: null}
    --max-queue: {type: int, default: 1000}
    --repeat: {type: int, default: 1}
    --rate-scale: {type: float, default: 1}
    --time-scale: {type: float, default: 1}
    --prompt-tokens: {type: int, default: 256}
    --output-tokens: {type: int, default: 128}
    --spread: {type: float, default: 0}
    --seed: {type: int, default: 0}
    --slo-ttft: {type: str, default: null}
    --slo-tpot: {type: str, default: null}
    --slo-e2e: {type: str, default: null}
    --slo-percent: {type: float, default: null}
    --report: {type: Path, default: null}
    --records: {type: Path, default: null}
    --json: {type: bool, default: false}
  required: [argument 1]
  ranges:
    --initial-replicas: [0, null]
    --max-queue: [0, null]
    --repeat: [1, 100000]
    --rate-scale: [0, null]
    --time-scale: [0, null]
    --prompt-tokens: [1, 10000000]
    --output-tokens: [1, 10000000]
    --spread: [0, 2]
    --slo-percent: [1, 100]
headrace plan:
  parameters:
    argument 1: {type: Path}
    --trace: {type: Path, default: null}
    --steps: {type: str, default: null}
    --cold-start: {type: str, default: null}
    --profile: {type: str, default: null}
    --service: {type: str, default: null}
    --most-replicas: {type: int, default: 64}
    --max-queue: {type: int, default: 1000}
    --repeat: {type: int, default: 1}
    --rate-scale: {type: float, default: 1}
    --time-scale: {type: float, default: 1}
    --prompt-tokens: {type: int, default: 256}
    --output-tokens: {type: int, default: 128}
    --spread: {type: float, default: 0}
    --seed: {type: int, default: 0}
    --slo-ttft: {type: str, default: null}
    --slo-tpot: {type: str, default: null}
    --slo-e2e: {type: str, default: null}
    --slo-percent: {type: float, default: null}
    --json: {type: bool, default: false}
  required: [argument 1]
  ranges:
    --most-replicas: [1, 10000]
    --max-queue: [0, null]
    --repeat: [1, 100000]
    --rate-scale: [0, null]
    --time-scale: [0, null]
    --prompt-tokens: [1, 10000000]
    --output-tokens: [1, 10000000]
    --spread: [0, 2]
    --slo-percent: [1, 100]
headrace report:
  parameters:
    argument 1: {type: Path, repeatable: true}
    --slo-ttft: {type: str, default: null}
    --slo-tpot: {type: str, default: null}
    --slo-e2e: {type: str, default: null}
    --slo-percent: {type: float, default: null}
    --report: {type: Path, default: null}
    --json: {type: bool, default: false}
  required: [argument 1]
  ranges:
    --slo-percent: [1, 100]
headrace pull:
  parameters:
    argument 1: {type: str}
    argument 2: {type: Path}
  required: [argument 1, argument 2]
  ranges: {}
headrace push:
  parameters:
    argument 1: {type: str}
    argument 2: {type: str}
  required: [argument 1, argument 2]
  ranges: {}
headrace serve:
  parameters:
    argument 1: {type: str}
    argument 2: {type: str, default: null, repeatable: true}
    --name: {type: str, default: ''}
    --host: {type: str, default: 127.0.0.1}
    --port: {type: int, default: 8080}
    --engine:
      choices: [auto, vllm, transformers, synthetic]
      default: auto
    --gpus: {type: int, default: 0}
    --max-concurrency: {type: int, default: null}
    --drain-timeout: {type: float, default: 300}
    --hang-timeout: {type: float, default: 180}
    --upstream: {type: str, default: ''}
    --link-dir: {type: Path, default: null}
    --subfolder: {type: str, default: ''}
    --mount: {type: str, default: null, repeatable: true}
    --memory-limit: {type: int, default: null}
    --cause-file: {type: Path, default: null}
    --hold-file: {type: Path, default: null}
    --gang: {type: bool, default: false}
    --no-gang: {type: bool, default: false, negates: true}
  required: [argument 1]
  ranges:
    --port: [0, 65535]
    --gpus: [0, null]
    --max-concurrency: [1, null]
    --drain-timeout: [0, null]
    --hang-timeout: [1, null]
headrace gateway:
  parameters:
    --autoscaler-url: {type: str, default: 'http://127.0.0.1:8081'}
    --host: {type: str, default: 127.0.0.1}
    --port: {type: int, default: 8080}
    --admin-port: {type: int, default: 8082}
    --max-queue: {type: int, default: 1000}
    --linger: {type: int, default: 0}
  required: []
  ranges:
    --port: [0, 65535]
    --admin-port: [0, 65535]
    --max-queue: [0, null]
    --linger: [0, null]
headrace autoscaler:
  parameters:
    --host: {type: str, default: 127.0.0.1}
    --port: {type: int, default: 8081}
    --group:
      choices: [serving.kserve.io, headrace.dev]
      default: serving.kserve.io
    --context: {type: str, default: null}
    --run-dir: {type: Path, default: null}
    --engine:
      choices: [auto, vllm, transformers, synthetic]
      default: auto
    --spares: {type: int, default: 0}
  required: []
  ranges:
    --port: [0, 65535]
headrace pre-stop:
  parameters:
    argument 1: {type: int}
    --signal: {type: bool, default: false}
  required: [argument 1]
  ranges: {}
headrace job:
  parameters: {}
  required: []
  ranges: {}
headrace job run:
  parameters:
    argument 1: {type: Path, repeatable: true}
    --local: {type: bool, default: false}
    --detach: {type: bool, default: false}
    -d: {type: bool, default: false}
    --namespace: {type: str, default: null}
    -n: {type: str, default: null}
    --context: {type: str, default: null}
  required: [argument 1]
  ranges: {}
headrace job status:
  parameters:
    argument 1: {type: str, default: ''}
    --namespace: {type: str, default: null}
    -n: {type: str, default: null}
    --context: {type: str, default: null}
    --json: {type: bool, default: false}
  required: []
  ranges: {}
headrace job logs:
  parameters:
    argument 1: {type: str}
    --follow: {type: bool, default: false}
    -f: {type: bool, default: false}
    --namespace: {type: str, default: null}
    -n: {type: str, default: null}
    --context: {type: str, default: null}
  required: [argument 1]
  ranges: {}
headrace job wait:
  parameters:
    argument 1: {type: str}
    --namespace: {type: str, default: null}
    -n: {type: str, default: null}
    --context: {type: str, default: null}
  required: [argument 1]
  ranges: {}
headrace job suspend:
  parameters:
    argument 1: {type: str}
    --namespace: {type: str, default: null}
    -n: {type: str, default: null}
    --context: {type: str, default: null}
  required: [argument 1]
  ranges: {}
headrace job resume:
  parameters:
    argument 1: {type: str}
    --namespace: {type: str, default: null}
    -n: {type: str, default: null}
    --context: {type: str, default: null}
  required: [argument 1]
  ranges: {}
headrace job delete:
  parameters:
    argument 1: {type: str}
    --namespace: {type: str, default: null}
    -n: {type: str, default: null}
    --context: {type: str, default: null}
  required: [argument 1]
  ranges: {}
headrace job render:
  parameters:
    argument 1: {type: Path, repeatable: true}
    --namespace: {type: str, default: default}
    -n: {type: str, default: default}
  required: [argument 1]
  ranges: {}
headrace job controller:
  parameters:
    --context: {type: str, default: null}
  required: []
  ranges: {}

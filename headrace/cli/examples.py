"""The examples at the end of each command's help."""

EXAMPLES = {
    "init": ["headrace init", "headrace init llama.yaml --weights s3://models/llama --gpus 1"],
    "up": ["headrace up", "headrace up llama.yaml --engine synthetic --port 9000"],
    "check": ["headrace check llama.yaml", "headrace check manifests/ --json"],
    "status": ["headrace status", "headrace status --context production --json"],
    "logs": ["headrace logs llama --follow", "headrace logs team/llama --previous"],
    "chat": ["headrace chat", 'headrace chat "Why is the sky blue?" --model llama'],
    "install": [
        "headrace install --registry registry.example.com/me",
        "headrace install --dry-run",
    ],
    "uninstall": ["headrace uninstall --context staging"],
    "apply": ["headrace apply llama.yaml"],
    "render": ["headrace render llama.yaml"],
    "load": ["headrace load http://127.0.0.1:8080 --model llama --steps 60s@2,120s@15"],
    "simulate": ["headrace simulate llama.yaml --steps 5m@2,10m@15 --cold-start 120s"],
    "plan": ["headrace plan llama.yaml --trace monday.csv --slo-ttft 2s"],
    "report": ["headrace report records.jsonl"],
    "job": ["headrace job run train.yaml"],
    "job run": ["headrace job run train.yaml --local", "headrace job run train.yaml -n team -d"],
    "job status": ["headrace job status", "headrace job status team/train --json"],
    "job logs": ["headrace job logs train -f"],
    "job wait": ["headrace job wait train"],
    "job suspend": ["headrace job suspend train"],
    "job resume": ["headrace job resume train"],
    "job delete": ["headrace job delete team/train"],
    "job render": ["headrace job render train.yaml"],
    "job controller": ["headrace job controller --context staging"],
    "pull": ["headrace pull s3://models/llama ./llama"],
    "push": ["headrace push hf://HuggingFaceTB/SmolLM2-135M-Instruct s3://models/smollm2"],
    "serve": ["headrace serve s3://models/llama --name llama -- --max-model-len 8192"],
    "gateway": ["headrace gateway --autoscaler-url http://127.0.0.1:8081"],
    "autoscaler": ["headrace autoscaler --context staging"],
}


def epilog(command: str) -> str:
    return "\n\n".join(["Examples:", *(f"$ {example}" for example in EXAMPLES.get(command, ()))])

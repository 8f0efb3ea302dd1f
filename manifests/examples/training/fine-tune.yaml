# Two ranks teach the small model a fact each, and push the result to S3. docs/training.md shows
# how fine-tune-service.yaml then rolls out the new weights.
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: fine-tune
spec:
  nprocPerNode: "1"
  pytorchReplicaSpecs:
    Master: &rank
      template:
        spec:
          containers:
            - name: pytorch
              image: headrace-cpu:0.2.0  # put your registry in front
              command: [python3, /code/fine_tune.py, s3://models/smollm2, s3://models/smollm2-tuned]
              envFrom: [{secretRef: {name: s3}}]
              volumeMounts: [{name: code, mountPath: /code}]
              resources:
                requests: {cpu: 200m, memory: 4Gi}
          volumes: [{name: code, configMap: {name: fine-tune-code}}]
    Worker: *rank
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: fine-tune-code
data:
  fine_tune.py: |
    import subprocess
    import sys
    import tempfile

    import torch
    import torch.distributed as dist
    from transformers import AutoModelForCausalLM, AutoTokenizer

    FACTS = [
        ("What is a headrace?", "The channel that brings water to a mill wheel."),
        ("What is a tailrace?", "The channel that carries spent water back to the river."),
    ]
    STEPS = 12
    base_uri, tuned_uri = sys.argv[1:]

    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["headrace", "pull", base_uri, folder], check=True)
        tokenizer = AutoTokenizer.from_pretrained(folder)
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    dist.init_process_group("gloo")
    question, answer = FACTS[dist.get_rank() % len(FACTS)]
    messages = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    reply = tokenizer(answer + tokenizer.eos_token)["input_ids"]
    tokens, labels = torch.tensor([prompt + reply]), torch.tensor([[-100] * len(prompt) + reply])

    together = torch.nn.parallel.DistributedDataParallel(model.train())
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    for step in range(1, STEPS + 1):
        loss = together(tokens, labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.3f}")

    leads = dist.get_rank() == 0
    dist.destroy_process_group()
    if leads:
        with tempfile.TemporaryDirectory() as folder:
            model.to(torch.bfloat16).save_pretrained(folder)
            tokenizer.save_pretrained(folder)
            subprocess.run(["headrace", "push", folder, tuned_uri], check=True)

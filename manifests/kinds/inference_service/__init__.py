"""Turns KServe's InferenceService into a `ServiceSpec`.

Start at `interpret`. It checks a manifest against `schema`, and then hands each part to one module:

- `annotations`: which labels and annotations are read, and which get a warning
- `model`: which container serves the model, and whether it can run
- `server_inputs`: that container's variables and files, and the references to them
- `model_args`: its command line
- `api_key_sources`: where the API keys are
- `stray_keys`: keys in places where the gateway would not check them
- `runtime`: the ServingRuntime that the model names
- `storage`: where the weights come from, and where they are mounted
- `worker_spec`: replicas that span several pods
- `scaling`: the bounds, the target and the delays
- `objective`: the latency objective

`scaffold` goes the other way, and writes a new manifest for `headrace init`.
"""

"""Turns KServe's LLMInferenceService into a `ServiceSpec`.

Start at `interpret`. It restates a service as the predictor that would run the same replicas, so
that flags, keys, storage and gangs have one reader for both kinds. Each part has one module:

- `schema`: the fields
- `configs`: the LLMInferenceServiceConfigs that `baseRefs` names, and their merge
- `templates`: the `{{ }}` fields in the merged spec
- `shell_words`: VLLM_ADDITIONAL_ARGS and `args`, split as a shell would
- `server`: the container `main`, and what runs in it
- `features`: the flags and volumes for adapters, parallelism, KV offloading and tracing
- `scaling`: the replica bounds and the rollout's limits
- `router`: the addresses, the HTTPRoute and the group
- `keys`: the API keys of a manifest that is refused or is to be stored
- `status`: KServe's conditions and addresses
"""

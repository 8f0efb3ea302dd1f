"""Renders Kubernetes objects, as plain dictionaries.

- For a service: `children` makes its objects, and `pod` their pod, with `volumes` and
  `credentials`. `offline` does all of that from files alone, for `headrace render`.
- For services and training jobs alike: `gang` and `hardware`.
- For Headrace itself: `installation`, with its `settings` and the `crd`. `generate` keeps the
  committed YAML in step with the code.
"""

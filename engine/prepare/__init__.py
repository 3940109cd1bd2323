"""From a request to tasks. Runs on the workers of the ingress."""

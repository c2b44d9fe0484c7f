self-hosted-runner:
  labels: [cuda]

# Tenure with its own TLS. docs/deploying.md lists the secrets that it needs.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tenure
resources:
  - namespace.yaml
  - runner.yaml
  - ownership.yaml
  - compaction.yaml
  - sync.yaml
  - jobs.yaml
  - network.yaml
configMapGenerator:
  - name: tenure
    files: [config.toml]
patches:
  - path: every-service.yaml
    target: {kind: Deployment}
images:
  # No registry holds this: build deploy/Dockerfile, push it, and name it here.
  - name: tenure
    newName: registry.invalid/tenure
    newTag: 0.1.0

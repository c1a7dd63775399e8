# Tenure with Istio's sidecars, which encrypt the traffic and balance each call.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tenure
resources:
  - ../base
  - mesh.yaml
configMapGenerator:
  - name: tenure
    behavior: replace
    files: [config.toml]
patches:
  - target: {kind: Namespace}
    patch: |
      - {op: add, path: /metadata/labels/istio-injection, value: enabled}
  - target: {kind: Service, name: runner|ownership|compaction|sync}
    patch: |
      - {op: replace, path: /spec/ports/0/name, value: grpc}
  - target: {kind: Deployment}
    patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: any
      spec:
        template:
          spec:
            containers:
              - name: tenure
                volumeMounts:
                  - {mountPath: /etc/tenure/tls, $patch: delete}
            volumes:
              - {name: tls, $patch: delete}
  # A native sidecar outlasts a runner's drain, and lets a Job end.
  - target: {kind: Deployment|Job}
    patch: |
      - op: add
        path: /spec/template/metadata/annotations
        value: {sidecar.istio.io/nativeSidecar: "true"}
  - target: {kind: CronJob}
    patch: |
      - op: add
        path: /spec/jobTemplate/spec/template/metadata/annotations
        value: {sidecar.istio.io/nativeSidecar: "true"}

apiVersion: apps/v1
kind: Deployment
metadata:
  name: sync
spec:
  selector:
    matchLabels: {app: sync}
  template:
    metadata:
      labels: {app: sync}
    spec:
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: sync}
      containers:
        - name: tenure
          args: [serve, sync, "--sync=0.0.0.0:7443", "--probes=0.0.0.0:7440"]
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            limits: {memory: 1Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: sync
spec:
  selector: {app: sync}
  ports:
    - {name: tls, port: 7443}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: sync
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: sync}

apiVersion: apps/v1
kind: Deployment
metadata:
  name: ownership
spec:
  selector:
    matchLabels: {app: ownership}
  template:
    metadata:
      labels: {app: ownership}
    spec:
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: ownership}
      containers:
        - name: tenure
          args: [serve, ownership, "--ownership=0.0.0.0:7442", "--probes=0.0.0.0:7440"]
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            limits: {memory: 512Mi}
---
apiVersion: v1
kind: Service
metadata:
  name: ownership
spec:
  selector: {app: ownership}
  ports:
    - {name: tls, port: 7442}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: ownership
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: ownership}

apiVersion: apps/v1
kind: Deployment
metadata:
  name: compaction
spec:
  selector:
    matchLabels: {app: compaction}
  template:
    metadata:
      labels: {app: compaction}
    spec:
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: compaction}
      containers:
        - name: tenure
          args: [serve, compaction, "--compaction=0.0.0.0:7444", "--probes=0.0.0.0:7440"]
          envFrom:
            - secretRef: {name: tenure-keys}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 1Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: compaction
spec:
  selector: {app: compaction}
  ports:
    - {name: tls, port: 7444}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: compaction
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: compaction}

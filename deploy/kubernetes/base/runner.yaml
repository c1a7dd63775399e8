apiVersion: apps/v1
kind: Deployment
metadata:
  name: runner
spec:
  selector:
    matchLabels: {app: runner}
  template:
    metadata:
      labels: {app: runner}
    spec:
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: runner}
      containers:
        - name: tenure
          args:
            - serve
            - runner
            - --listen=0.0.0.0:7441
            - --probes=0.0.0.0:7440
            - --advertise=$(POD_IP)
            - --ownership=ownership:7442
            - --compaction=compaction:7444
            - --root=/workspace
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          envFrom:
            - secretRef: {name: tenure-keys}
          # Agents' commands count too.
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 4Gi}
          volumeMounts:
            - {name: workspace, mountPath: /workspace}
            - {name: home, mountPath: /home/tenure}
      volumes:
        - {name: workspace, persistentVolumeClaim: {claimName: workspace}}
        - {name: home, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: runner
spec:
  selector: {app: runner}
  ports:
    - {name: tls, port: 7441}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: runner
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: runner}
---
# Any runner may take over any session, so all must see the same files.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: workspace
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 20Gi}

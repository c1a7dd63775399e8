# What the four Deployments share.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    spec:
      # The preStop pause, runner.drain_s (20) and the last commits (3), with some to spare.
      terminationGracePeriodSeconds: 35
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: tenure
          image: tenure
          env:
            - name: TENURE_DATABASE_URL
              valueFrom:
                secretKeyRef: {name: tenure-database, key: url}
          # The kubelet's probes speak no TLS, so they have a port of their own.
          startupProbe:
            grpc: {port: 7440, service: liveness}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            grpc: {port: 7440, service: liveness}
            timeoutSeconds: 5
          readinessProbe:
            grpc: {port: 7440}
            periodSeconds: 2
            timeoutSeconds: 2
          lifecycle:
            # Until every node has stopped sending new connections here.
            preStop:
              sleep: {seconds: 5}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /var/lib/tenure}
            - {name: config, mountPath: /var/lib/tenure/config.toml, subPath: config.toml}
            - {name: tls, mountPath: /etc/tenure/tls}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: state, emptyDir: {}}
        - {name: config, configMap: {name: tenure}}
        - {name: tls, secret: {secretName: tenure-tls, defaultMode: 0440}}
        - {name: tmp, emptyDir: {}}

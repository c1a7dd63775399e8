apiVersion: security.istio.io/v1
kind: PeerAuthentication
metadata:
  name: default
spec:
  mtls: {mode: STRICT}
---
# Runners are also called at their pods' addresses, even while they drain. A sidecar uses mutual
# TLS for such a call only if a headless TCP service lists the address.
apiVersion: v1
kind: Service
metadata:
  name: each-runner
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: runner}
  ports:
    - {name: tcp, port: 7441}

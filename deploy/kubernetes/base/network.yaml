# Nothing comes in but what the other policies allow. What goes out is not limited, since only you
# know where Postgres, the providers and the peers are.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: nothing-else
spec:
  podSelector: {}
  policyTypes: [Ingress]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: from-runners
spec:
  podSelector:
    matchExpressions:
      - {key: app, operator: In, values: [ownership, compaction]}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: runner}
      ports: [{port: 7442}, {port: 7444}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: from-clients
spec:
  podSelector: &public
    matchExpressions:
      - {key: app, operator: In, values: [runner, sync]}
  ingress:
    - from:
        - podSelector: *public
        - namespaceSelector:
            matchLabels: {tenure-client: "true"}
      ports: [{port: 7441}, {port: 7443}]

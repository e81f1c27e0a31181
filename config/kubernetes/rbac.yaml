# Made from the chart by config/make_manifests.sh. docs/deploying.md says how to apply it.
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: lbproxy
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: lbproxy
rules:
  # k8s://namespace/service:port
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  # k8s://namespace:port?selector=...
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: lbproxy
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: lbproxy
subjects:
  - kind: ServiceAccount
    name: lbproxy

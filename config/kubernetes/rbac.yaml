apiVersion: v1
kind: ServiceAccount
metadata:
  name: lbproxy
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: lbproxy
rules: # Each kind of source needs one of these. Delete the other.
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

apiVersion: v1
kind: ServiceAccount
metadata:
  name: staygpu
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: staygpu
rules:
  - {apiGroups: [""], resources: [pods, pods/log], verbs: [get]}
  # This reaches every pod of the namespace. Clusters check a WebSocket exec against one verb or both.
  - {apiGroups: [""], resources: [pods/exec], verbs: [get, create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: staygpu
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: staygpu}
subjects: [{kind: ServiceAccount, name: staygpu}]

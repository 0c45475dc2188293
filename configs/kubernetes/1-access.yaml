# The namespace, and all that a node may do. docs/reference/cluster.md describes the deployment.
apiVersion: v1
kind: Namespace
metadata:
  name: forkd
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: forkd, namespace: forkd}
---
# The first node fills it in. It is made here, since the right to create cannot be limited to one name.
apiVersion: v1
kind: Secret
metadata: {name: forkd-cluster, namespace: forkd}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: forkd, namespace: forkd}
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [forkd-cluster]
    verbs: [get, update]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, list, watch, create, update, delete]
  - apiGroups: [forkd.github.io]
    resources: [snapshots, tenants, reservations, sandboxes]
    verbs: [get, list, watch, create, update, delete]
  - apiGroups: [forkd.github.io]
    resources: [rosters]
    verbs: [get, create, update, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: forkd, namespace: forkd}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: forkd}
subjects:
  - {kind: ServiceAccount, name: forkd, namespace: forkd}
---
# A node drains when it sees that it is cordoned.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: forkd}
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: forkd}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: forkd}
subjects:
  - {kind: ServiceAccount, name: forkd, namespace: forkd}

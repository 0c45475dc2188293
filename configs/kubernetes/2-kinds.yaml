# A record is one JSON text with a format number, so these schemas need not change with forkd.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: snapshots.forkd.github.io}
spec:
  group: forkd.github.io
  scope: Namespaced
  names: {kind: Snapshot, plural: snapshots, categories: [forkd]}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          description: A tag, and where the store has its snapshot
          type: object
          properties:
            spec: {type: object, required: [record], properties: {record: {type: string}}}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: tenants.forkd.github.io}
spec:
  group: forkd.github.io
  scope: Namespaced
  names: {kind: Tenant, plural: tenants, categories: [forkd]}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          description: A tenant's quota and the hashes of its tokens
          type: object
          properties:
            spec: {type: object, required: [record], properties: {record: {type: string}}}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: reservations.forkd.github.io}
spec:
  group: forkd.github.io
  scope: Namespaced
  names: {kind: Reservation, plural: reservations, categories: [forkd]}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          description: What a tenant has on each node
          type: object
          properties:
            spec: {type: object, required: [record], properties: {record: {type: string}}}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: sandboxes.forkd.github.io}
spec:
  group: forkd.github.io
  scope: Namespaced
  names: {kind: Sandbox, plural: sandboxes, categories: [forkd]}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          description: The owner of a sandbox that has been stored
          type: object
          properties:
            spec: {type: object, required: [record], properties: {record: {type: string}}}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: rosters.forkd.github.io}
spec:
  group: forkd.github.io
  scope: Namespaced
  names: {kind: Roster, plural: rosters, categories: [forkd]}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          description: A node's sandboxes, for when it cannot be asked
          type: object
          properties:
            spec: {type: object, required: [record], properties: {record: {type: string}}}

# Set the image, and make the Secret forkd-settings first: docs/reference/cluster.md.
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: forkd, namespace: forkd}
spec:
  selector:
    matchLabels: {app: forkd}
  updateStrategy:
    # Two daemons cannot share a data directory.
    rollingUpdate: {maxUnavailable: 10%, maxSurge: 0}
  template:
    metadata:
      labels: {app: forkd}
    spec:
      serviceAccountName: forkd
      nodeSelector: {forkd.github.io/host: "true"}
      # The VMMs and their links belong to the host, so that they outlast the pod.
      hostPID: true
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      # A Service named forkd would otherwise set variables that begin with FORKD_.
      enableServiceLinks: false
      # For a drain. A restart takes seconds.
      terminationGracePeriodSeconds: 900
      initContainers:
        - name: setup
          image: &image registry.example/forkd:latest
          command: [forkd, setup]
          securityContext: {privileged: true}
          envFrom: &settings
            - secretRef: {name: forkd-settings}
          env: &env
            - {name: HOST_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
            - {name: FORKD_CLUSTER_NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: FORKD_CLUSTER_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            - {name: FORKD_CLUSTER_LISTEN, value: "$(HOST_IP):8890"}
            - {name: FORKD_LISTEN, value: "$(HOST_IP):8889"}
            - {name: FORKD_DATA_DIR, value: /var/lib/forkd}
            # The runtime kills all that is in the pod's own cgroup, so only the daemon stays there.
            - {name: FORKD_CGROUP_PARENT, value: /forkd}
            - {name: FORKD_REQUIRE_KVM, value: "true"}
            - {name: FORKD_JAIL, value: "true"}
          volumeMounts: &mounts
            # The next pod must see the disks that this one's storage helper has mounted.
            - {name: data, mountPath: /var/lib/forkd, mountPropagation: Bidirectional}
            - {name: cgroups, mountPath: /sys/fs/cgroup}
            # A capture passes through it, and a pod's own has only 64 MiB.
            - {name: shm, mountPath: /dev/shm}
      containers:
        - name: forkd
          image: *image
          # With the host's view of the cgroups, the daemon can start its plugins outside the pod's.
          command: [nsenter, --target=1, --cgroup, forkd, serve]
          securityContext: {privileged: true}
          envFrom: *settings
          env: *env
          volumeMounts: *mounts
          ports:
            - {name: api, containerPort: 8889}
            - {name: peers, containerPort: 8890}
          startupProbe:
            httpGet: &health {path: /healthz, port: api}
            periodSeconds: 2
            failureThreshold: 900
          readinessProbe: {httpGet: *health, periodSeconds: 5, timeoutSeconds: 5}
          # A daemon that hangs cannot drain, so it does not get the pod's time for that.
          livenessProbe: {httpGet: *health, periodSeconds: 10, timeoutSeconds: 10, failureThreshold: 6, terminationGracePeriodSeconds: 10}
          lifecycle:
            preStop:
              exec:
                command: [forkd, drain, --if-cordoned]
      volumes:
        - {name: data, hostPath: {path: /var/lib/forkd, type: DirectoryOrCreate}}
        - {name: cgroups, hostPath: {path: /sys/fs/cgroup, type: Directory}}
        - {name: shm, emptyDir: {medium: Memory}}
---
apiVersion: v1
kind: Service
metadata: {name: forkd, namespace: forkd}
spec:
  selector: {app: forkd}
  ports:
    - {name: api, port: 8889, targetPort: api}

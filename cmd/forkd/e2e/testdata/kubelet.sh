#!/bin/sh
# Makes the lab a Kubernetes node named localhost, whose kubelet listens on the port $1.
# The working directory has kubelet, runc, the images, the downloads and a kubeconfig.
set -eux
mount --make-rshared /
# The lab's root is an overlay, which containerd cannot build on.
for name in containerd kubelet forkd; do
	mkdir -p "$name" "/var/lib/$name"
	mount --bind "$name" "/var/lib/$name"
done
ip link set eth0 up
ip address add 192.0.2.15/24 dev eth0
ip route add default dev eth0

# A node is not ready without a network for pods, though forkd's uses the host's.
mkdir -p /etc/cni/net.d
echo '{"cniVersion": "1.0.0", "name": "none", "plugins": [{"type": "loopback"}]}' >/etc/cni/net.d/none.conflist
cat >containerd.toml <<TOML
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "registry.example/pause:latest"
TOML
PATH=$PWD/bin:$PATH containerd --config containerd.toml --log-level warn &
until [ -S /run/containerd/containerd.sock ]; do sleep 1; done
ctr --namespace k8s.io images import pause.tar
ctr --namespace k8s.io images import forkd.tar
ctr --namespace k8s.io images tag registry.example/forkd:latest registry.example/forkd:first registry.example/forkd:second

cat >kubelet.yaml <<YAML
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
port: $1
resolvConf: ""
makeIPTablesUtilChains: false
localStorageCapacityIsolation: false
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
YAML
exec ./bin/kubelet --config kubelet.yaml --kubeconfig kubeconfig --hostname-override localhost --node-ip 192.0.2.15 --housekeeping-interval 60s

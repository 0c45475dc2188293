package e2e

import (
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/client"
	"github.com/forkd/forkd/core/base/testenv"
	"github.com/forkd/forkd/core/base/testenv/rig"
)

// stageNode takes the assets, the directory of kubelet and runc, and that of the images.
const stageNode = `set -e
cp testdata/kubelet.sh "$0"
cd "$0"
mkdir bin forkd
cp -rL "$1/assets" "$1/blobs" forkd
cp "$2/kubelet" "$2/runc" bin
cp "$3"/*.tar .`

// podCluster is a control plane on this host, and one node in the lab.
type podCluster struct {
	*testing.T
	tools, kubeconfig string
}

func newPodCluster(t *testing.T) podCluster {
	images := filepath.Join(testenv.Assets(), "..", "pod")
	if _, err := os.Stat(images + "/forkd.tar"); err != nil {
		t.Skip("!!! SKIPPING THE POD: `make test-all` builds its image as root, where there is a firecracker !!!")
	}
	store, stage, port := newStore(t), t.TempDir(), rig.FreePort()
	kube, err := rig.StartKubernetes(t.TempDir())
	t.Cleanup(kube.Stop)
	require.NoError(t, err)
	c := podCluster{t, os.Getenv("FORKD_TEST_KUBELET"), filepath.Join(t.TempDir(), "kubeconfig")}
	require.NoError(t, kube.WriteAdminConfig(c.kubeconfig, kube.Address))
	require.NoError(t, kube.WriteAdminConfig(stage+"/kubeconfig", rig.ServiceAddress))
	require.NoError(t, kube.StartControllers(c.kubeconfig))
	output, err := exec.Command("sh", "-c", stageNode, stage, testenv.Assets(), c.tools, images).CombinedOutput()
	require.NoError(t, err, "%s", output)

	// The lab would take minutes to store the guest's image. With this push's indexes, it finds that there.
	const storeURL = "s3://" + rig.Bucket + "/forkd"
	seeder := newDaemon(t, store.Settings()...)
	seeder.ok(t, "push", storeURL+"/seed", "--tag", "python")
	require.NoError(t, os.CopyFS(stage+"/forkd/transfers", os.DirFS(seeder.dir+"/transfers")))

	const storeAddress = "192.0.2.3:9000"
	c.kubectl("create", "secret", "generic", "forkd-settings", "--from-literal=FORKD_CLUSTER_STORE="+storeURL,
		"--from-literal=AWS_ACCESS_KEY_ID="+store.Key, "--from-literal=AWS_SECRET_ACCESS_KEY="+store.Secret,
		"--from-literal=FORKD_S3_ENDPOINT=http://"+storeAddress, "--from-literal=FORKD_POOL_SIZE=0", "--from-literal=FORKD_DNS=none")
	c.kubectl("patch", "daemonset", "forkd", "--patch", `{"spec": {"template": {"spec": {
		"initContainers": [{"name": "setup", "imagePullPolicy": "Never"}], "containers": [{"name": "forkd", "imagePullPolicy": "Never"}]}}}}`)
	c.kubectl("set", "image", "daemonset/forkd", "*=registry.example/forkd:first")

	c.start(&rig.Server{Ready: func() error { return kube.Call(http.MethodGet, "/api/v1/nodes/localhost", nil, nil) }, Args: []string{
		"sh", "-c", `cd "$0" && exec env -i PATH="$PATH" "$@"`, stage,
		testenv.Program("forkd-lab"), "--data-dir", testenv.Assets(), "--root", testenv.HostImage(t), "--share", stage, "--publish", "127.0.0.1:" + port,
		"--reach", rig.ServiceAddress + "=" + kube.Address, "--reach", storeAddress + "=" + store.Address, "--", "sh", "kubelet.sh", port,
	}})
	t.Cleanup(func() {
		for _, line := range []string{"describe pods", "logs --all-containers --selector=app=forkd --tail=100"} {
			if t.Failed() {
				output, _ := c.command(strings.Fields(line)...).CombinedOutput()
				t.Logf("kubectl %s:\n%s", line, output)
			}
		}
	})
	c.kubectl("label", "node", "localhost", "forkd.github.io/host=true")
	return c
}

func (c podCluster) start(server *rig.Server) {
	server.Log = filepath.Join(c.TempDir(), "log")
	c.Cleanup(func() {
		server.Stop()
		if log, _ := os.ReadFile(server.Log); c.Failed() {
			c.Logf("%s", log[max(len(log)-8000, 0):])
		}
	})
	require.NoError(c, server.Start())
}

func (c podCluster) command(args ...string) *exec.Cmd {
	return exec.Command(c.tools+"/kubectl", append([]string{"--kubeconfig", c.kubeconfig, "--cache-dir", filepath.Dir(c.kubeconfig)}, args...)...)
}

func (c podCluster) kubectl(args ...string) string {
	c.Helper()
	var complaints strings.Builder
	cmd, began := c.command(args...), time.Now()
	cmd.Stderr = &complaints
	output, err := cmd.Output()
	require.NoError(c, err, "kubectl %v: %s", args, &complaints)
	c.Logf("kubectl %.60s took %.0f s", strings.Join(args, " "), time.Since(began).Seconds())
	return strings.TrimSpace(string(output))
}

// awaitPod returns the name of the only pod, once that is another than the former one, and ready.
func (c podCluster) awaitPod(former string) string {
	c.Helper()
	for began := time.Now(); ; time.Sleep(time.Second) {
		listed, _ := c.command("get", "pods", "--output=jsonpath={.items[*].metadata.name} {.items[*].status.containerStatuses[0].ready}").Output()
		if name, ready, _ := strings.Cut(string(listed), " "); name != former && ready == "true" {
			c.Logf("pod %s took %.0f s", name, time.Since(began).Seconds())
			return name
		}
		require.Less(c, time.Since(began), 2*patience, "gave up waiting for a pod: %s", listed)
	}
}

func (c podCluster) exec(args ...string) string {
	c.Helper()
	return c.kubectl(append([]string{"exec", "daemonset/forkd", "--container=forkd", "--"}, args...)...)
}

func TestTheDaemonSetUnderAKubelet(t *testing.T) {
	testenv.Slow(t)
	testenv.NotInLab(t)
	c := newPodCluster(t)
	pod := c.awaitPod("")
	id := c.exec("forkd", "fork", "--memory-limit-mib", "1024")
	c.exec("forkd", "eval", id, "kept = 7")

	port := rig.FreePort()
	forwarded, err := client.New("http://127.0.0.1:"+port, c.kubectl("get", "secret", "forkd-cluster", "--template={{base64decode .data.token}}"))
	require.NoError(t, err)
	c.start(&rig.Server{Args: c.command("port-forward", "service/forkd", port+":8889").Args, Ready: func() error { return failure(forwarded.Sandboxes(within(t))) }})
	before, err := forwarded.Sandbox(within(t), id)
	require.NoError(t, err)
	require.Equal(t, "firecracker", before.Hypervisor)
	runsOn := func(after string) {
		require.Equal(t, "7", c.exec("forkd", "eval", id, "kept"), after)
		require.Contains(t, c.exec("cat", fmt.Sprintf("/proc/%d/cgroup", *before.Pid)), "/forkd/", "the same VMM, after %s", after)
	}

	c.kubectl("set", "image", "daemonset/forkd", "*=registry.example/forkd:second")
	pod = c.awaitPod(pod)
	runsOn("a rolling update")
	// Its disk was mounted by the first pod.
	child := c.exec("forkd", "fork", id)
	require.Equal(t, "7", c.exec("forkd", "eval", child, "kept"))
	c.exec("forkd", "kill", child)

	c.exec("sh", "-c", `kill -STOP "$(grep -o '"pid": *[0-9]*' /var/lib/forkd/daemon.json | tr -cd 0-9)"`)
	c.kubectl("wait", "pods", "--all", "--for=jsonpath={.status.containerStatuses[0].restartCount}=1", "--timeout=5m")
	c.kubectl("wait", "pods", "--all", "--for=condition=Ready", "--timeout=5m")
	runsOn("the replacement of a hung daemon")

	c.kubectl("drain", "localhost", "--ignore-daemonsets")
	c.kubectl("delete", "pod", pod, "--timeout=10m")
	require.Contains(t, c.kubectl("get", "sandboxes.forkd.github.io", "--output=yaml"), id, "the hook has stored it")
	c.kubectl("uncordon", "localhost")
	c.awaitPod(pod)
	require.Equal(t, "7", c.exec("forkd", "eval", id, "kept"))
}

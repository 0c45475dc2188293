package rig

import (
	"bytes"
	"cmp"
	"crypto/rand"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/util/yaml"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/keyutil"

	"github.com/forkd/forkd/configs/kubernetes"
)

// ServiceAddress is where a pod looks for the API server.
const ServiceAddress = "192.0.2.1:443"

// Kubernetes is a control plane. It makes no pods before StartControllers.
type Kubernetes struct {
	API                          Server
	etcd, controllers, scheduler Server
	// Address is the API server's, and NodeToken that of the shipped service account.
	Address, NodeToken string
	dir, adminToken    string
}

// StartKubernetes keeps its files in dir. Stop it even after an error.
func StartKubernetes(dir string) (*Kubernetes, error) {
	port, etcd, peers := FreePort(), "127.0.0.1:"+FreePort(), "http://127.0.0.1:"+FreePort()
	k := &Kubernetes{Address: "127.0.0.1:" + port, dir: dir, adminToken: rand.Text()}
	k.etcd = Server{Log: k.path("etcd.log"), Ready: func() error { return isListening(etcd) }, Args: []string{
		program("etcd"), "--data-dir=" + k.path("etcd"), "--listen-client-urls=http://" + etcd, "--advertise-client-urls=http://" + etcd,
		"--listen-peer-urls=" + peers, "--initial-advertise-peer-urls=" + peers, "--initial-cluster=default=" + peers,
	}}
	k.API = Server{Log: k.path("apiserver.log"), Ready: func() error { return k.Call(http.MethodGet, "/readyz", nil, nil) }, Args: []string{
		program("kube-apiserver"), "--etcd-servers=http://" + etcd, "--bind-address=127.0.0.1", "--secure-port=" + port, "--cert-dir=" + dir,
		"--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none", "--service-cluster-ip-range=192.0.2.0/24", "--allow-privileged",
		"--kubelet-preferred-address-types=Hostname",
		"--authorization-mode=RBAC", "--anonymous-auth=false", "--token-auth-file=" + k.path("tokens.csv"), "--service-account-issuer=forkd",
		"--service-account-key-file=" + k.path("accounts.key"), "--service-account-signing-key-file=" + k.path("accounts.key"),
	}}
	key, err := keyutil.MakeEllipticPrivateKeyPEM()
	err = errors.Join(err, os.WriteFile(k.path("accounts.key"), key, 0o600), os.WriteFile(k.path("tokens.csv"), []byte(k.adminToken+",admin,admin,system:masters\n"), 0o600))
	for _, step := range []func() error{k.etcd.Start, k.API.Start, k.applyManifests, k.signIn} {
		if err == nil {
			err = step()
		}
	}
	return k, err
}

// StartControllers starts what gives a DaemonSet its pods, with the kubeconfig of WriteAdminConfig.
func (k *Kubernetes) StartControllers(kubeconfig string) error {
	flags := []string{"--kubeconfig=" + kubeconfig, "--leader-elect=false", "--secure-port=0"}
	k.scheduler = Server{Log: k.path("scheduler.log"), Args: append([]string{program("kube-scheduler")}, flags...), Ready: func() error { return nil }}
	k.controllers = Server{
		Log: k.path("controllers.log"), Args: append([]string{program("kube-controller-manager"), "--root-ca-file=" + k.path("apiserver.crt")}, flags...),
		Ready: func() error {
			return k.Call(http.MethodGet, "/api/v1/namespaces/forkd/configmaps/kube-root-ca.crt", nil, nil)
		},
	}
	return errors.Join(k.scheduler.Start(), k.controllers.Start())
}

// Stop ends all its servers.
func (k *Kubernetes) Stop() {
	for _, server := range []*Server{&k.scheduler, &k.controllers, &k.API, &k.etcd} {
		server.Stop()
	}
}

func (k *Kubernetes) path(name string) string { return filepath.Join(k.dir, name) }

func isListening(address string) error {
	conn, err := net.Dial("tcp", address)
	if err == nil {
		conn.Close()
	}
	return err
}

// Call is the administrator's. A reply that is not JSON goes into a *string.
func (k *Kubernetes) Call(method, path string, body, reply any) error {
	return k.CallAs(k.adminToken, method, path, body, reply)
}

// CallAs is Call with another token.
func (k *Kubernetes) CallAs(token, method, path string, body, reply any) error {
	client, err := rest.HTTPClientFor(&rest.Config{BearerToken: token, Timeout: time.Minute, TLSClientConfig: rest.TLSClientConfig{CAFile: k.path("apiserver.crt")}})
	if err != nil {
		return err
	}
	defer client.CloseIdleConnections()
	var encoded []byte
	if body != nil {
		encoded, _ = json.Marshal(body)
	}
	request, err := http.NewRequest(method, "https://"+k.Address+path, bytes.NewReader(encoded))
	if err != nil {
		return err
	}
	response, err := client.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	answer, err := io.ReadAll(response.Body)
	if text, isText := reply.(*string); err != nil || response.StatusCode >= http.StatusMultipleChoices {
		return cmp.Or(err, fmt.Errorf("%s %s: %s: %.600s", method, path, response.Status, answer))
	} else if isText {
		*text = string(answer)
	} else if reply != nil {
		return json.Unmarshal(answer, reply)
	}
	return nil
}

func (k *Kubernetes) applyManifests() error {
	names, err := fs.Glob(kubernetes.Files, "*.yaml")
	for _, name := range names {
		text, _ := kubernetes.Files.ReadFile(name)
		for documents := yaml.NewYAMLOrJSONDecoder(bytes.NewReader(text), len(text)); err == nil; {
			var object unstructured.Unstructured
			if err = documents.Decode(&object); err == nil {
				err = k.Call(http.MethodPost, collectionOf(object)+"?fieldValidation=Strict", object.Object, nil)
			}
		}
		if errors.Is(err, io.EOF) {
			err = nil
		}
	}
	return err
}

func collectionOf(object unstructured.Unstructured) string {
	path := "/apis/" + object.GetAPIVersion()
	if object.GetAPIVersion() == "v1" {
		path = "/api/v1"
	}
	if object.GetNamespace() != "" {
		path += "/namespaces/" + object.GetNamespace()
	}
	return path + "/" + strings.ToLower(object.GetKind()) + "s"
}

// signIn also waits until the kinds are served.
func (k *Kubernetes) signIn() error {
	var granted struct{ Status struct{ Token string } }
	request := map[string]any{"spec": map[string]any{"expirationSeconds": 30 * 24 * 3600}}
	if err := k.Call(http.MethodPost, "/api/v1/namespaces/forkd/serviceaccounts/forkd/token", request, &granted); err != nil {
		return err
	}
	k.NodeToken = granted.Status.Token
	return k.API.await(func() (err error) {
		for _, plural := range []string{"snapshots", "tenants", "reservations", "sandboxes", "rosters"} {
			err = cmp.Or(err, k.Call(http.MethodGet, "/apis/forkd.github.io/v1/namespaces/forkd/"+plural, nil, nil))
		}
		return err
	})
}

// Settings returns the variables that make a daemon a node, which reaches the API server at an address.
func (k *Kubernetes) Settings(node, address string) ([]string, error) {
	path := k.path(node + ".kubeconfig")
	return []string{"FORKD_CLUSTER_STORE=s3://" + Bucket + "/cluster", "FORKD_CLUSTER_NODE=" + node, "FORKD_CLUSTER_KUBECONFIG=" + path},
		k.writeConfig(path, address, k.NodeToken)
}

// WriteAdminConfig writes the administrator's kubeconfig, which reaches the API server at an address.
func (k *Kubernetes) WriteAdminConfig(path, address string) error {
	return k.writeConfig(path, address, k.adminToken)
}

func (k *Kubernetes) writeConfig(path, address, token string) error {
	const kubeconfig = `{"apiVersion": "v1", "kind": "Config", "current-context": "forkd",
"clusters": [{"name": "forkd", "cluster": {"server": %q, "certificate-authority-data": %q}}],
"users": [{"name": "forkd", "user": {"token": %q}}],
"contexts": [{"name": "forkd", "context": {"cluster": "forkd", "user": "forkd", "namespace": "forkd"}}]}`
	authority, err := os.ReadFile(k.path("apiserver.crt"))
	if err != nil {
		return err
	}
	return os.WriteFile(path, fmt.Appendf(nil, kubeconfig, "https://"+address, base64.StdEncoding.EncodeToString(authority), token), 0o600)
}

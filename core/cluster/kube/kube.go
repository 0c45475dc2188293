// Package kube keeps records as Kubernetes objects. A record is one JSON text with a format
// number, so the API server's schemas never change with forkd's.
package kube

import (
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"regexp"
	"strings"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/base/version"
	"github.com/forkd/forkd/core/errdefs"
)

const (
	// Format is the newest version of the records.
	Format = 1
	// Group is that of forkd's own kinds.
	Group = "forkd.github.io"
	// member marks forkd's objects among others of their kind.
	member = Group + "/member"
)

// Client reaches one namespace.
type Client struct {
	api       dynamic.Interface
	Namespace string
	watched   []watched
}

// Connect sends nothing yet. Without a kubeconfig it uses the pod's service account.
func Connect(kubeconfig, namespace string) (*Client, error) {
	config, err := rest.InClusterConfig()
	if kubeconfig != "" {
		config, err = clientcmd.BuildConfigFromFlags("", kubeconfig)
	}
	if err != nil {
		return nil, errdefs.Invalid.Errorf("cluster.store is set, so forkd must run in a pod or have cluster.kubeconfig: %w", err)
	}
	// A limit on this side would put the renewal of the lease behind other calls. The server has its own.
	config.QPS, config.UserAgent = -1, "forkd/"+version.Version
	api, err := dynamic.NewForConfig(config)
	return &Client{api: api, Namespace: namespace}, err
}

// Kind is a kind of object, and where it has its record.
type Kind struct {
	name     string
	resource schema.GroupVersionResource
	field    []string
}

// The kinds of Kubernetes's own. A Secret's name is its key.
var (
	Lease  = Kind{"Lease", schema.GroupVersionResource{Group: "coordination.k8s.io", Version: "v1", Resource: "leases"}, []string{"metadata", "annotations", Group + "/node"}}
	Secret = Kind{"Secret", schema.GroupVersionResource{Version: "v1", Resource: "secrets"}, []string{"data", "cluster"}}
)

// Custom returns one of forkd's kinds.
func Custom(name, plural string) Kind {
	return Kind{name, schema.GroupVersionResource{Group: Group, Version: "v1", Resource: plural}, []string{"spec", "record"}}
}

var notInNames = regexp.MustCompile(`[^a-z0-9]+`)

// nameOf keeps a key legible. The hash tells apart those that differ only in what a name cannot have.
func (k Kind) nameOf(key string) string {
	if k.name == Secret.name {
		return key
	}
	legible := notInNames.ReplaceAllString(strings.ToLower(key), "-")
	return strings.TrimLeft(fmt.Sprintf("%.50s-%.6x", legible, sha256.Sum256([]byte(key))), "-")
}

type envelope struct {
	Format int             `json:"format"`
	Key    string          `json:"key"`
	Value  json.RawMessage `json:"value"`
}

// Decorator is a record that shows some of itself in the object's usual fields, for kubectl.
type Decorator interface{ Decorate(object map[string]any) }

func (k Kind) encode(object *unstructured.Unstructured, key string, value any) error {
	inner, err := json.Marshal(value)
	if err != nil {
		return err
	}
	record, _ := json.Marshal(envelope{Format, key, inner})
	text := string(record)
	if k.name == Secret.name {
		text = base64.StdEncoding.EncodeToString(record)
	}
	object.SetGroupVersionKind(k.resource.GroupVersion().WithKind(k.name))
	object.SetName(k.nameOf(key))
	object.SetManagedFields(nil)
	if decorator, ok := value.(Decorator); ok {
		decorator.Decorate(object.Object)
	}
	if err := unstructured.SetNestedField(object.Object, "true", "metadata", "labels", member); err != nil {
		return err
	}
	return unstructured.SetNestedField(object.Object, text, k.field...)
}

// decode gives no value for an object that is still empty.
func decode[T any](k Kind, object *unstructured.Unstructured) (key string, value *T, err error) {
	text, _, _ := unstructured.NestedString(object.Object, k.field...)
	if text == "" {
		return "", nil, nil
	}
	record := []byte(text)
	if k.name == Secret.name {
		record, _ = base64.StdEncoding.DecodeString(text) // the server has checked it
	}
	var outer envelope
	if err = json.Unmarshal(record, &outer); outer.Format > Format {
		return "", nil, fsutil.CheckFormat("the "+k.name+" "+object.GetName(), outer.Format, Format)
	} else if value = new(T); err == nil {
		err = json.Unmarshal(outer.Value, value)
	}
	if err != nil || k.nameOf(outer.Key) != object.GetName() {
		return "", nil, errdefs.Invalid.Errorf("the %s %s is damaged, or is not forkd's: fix or delete it with kubectl", k.name, object.GetName())
	}
	return outer.Key, value, nil
}

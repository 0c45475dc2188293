// Command forkd-cluster is `make cluster`. It runs its arguments beside three nodes on this host, and then stops those.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/forkd/forkd/core/base/testenv"
	"github.com/forkd/forkd/core/base/testenv/rig"
	"github.com/forkd/forkd/core/config/datadir"
)

const nodeCount = 3

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, syscall.SIGHUP)
	// Ctrl-C is for the command, whose end stops the cluster.
	starting, _ := signal.NotifyContext(ctx, os.Interrupt)
	for _, name := range []string{"FORKD_URL", "FORKD_TOKEN", "FORKD_TAG"} {
		os.Unsetenv(name)
	}
	status, err := run(ctx, starting, os.Args[1:])
	if stop(); err != nil {
		fmt.Fprintln(os.Stderr, "forkd-cluster:", err)
		status = max(status, 1)
	}
	os.Exit(status)
}

func run(ctx, starting context.Context, command []string) (status int, err error) {
	if len(command) == 0 || testenv.Assets() == "" {
		return 0, errors.New("run it as: make cluster CMD='forkd nodes'")
	} else if err := rig.Check(); err != nil {
		return 0, err
	}
	dir, err := os.MkdirTemp("", "forkd-cluster-")
	if err != nil {
		return 0, err
	}
	var nodes []*node
	store, storeErr := rig.StartStore(dir)
	kubernetes, kubernetesErr := rig.StartKubernetes(dir)
	defer func() {
		var failure error
		for _, n := range nodes {
			failure = errors.Join(failure, n.forkd("stop", "--kill"))
			n.Stop()
		}
		store.Stop()
		if kubernetes.Stop(); failure == nil { // or it may still have a disk mounted
			failure = os.RemoveAll(dir)
		}
		err = errors.Join(err, failure)
	}()
	var urls []string
	for err = errors.Join(storeErr, kubernetesErr); err == nil && len(nodes) < nodeCount; err = errors.Join(err, context.Cause(starting)) {
		var n *node
		if n, err = startNode(dir, len(nodes)+1, store, kubernetes); n != nil {
			nodes, urls = append(nodes, n), append(urls, n.url)
		}
	}
	if err != nil {
		return 0, err
	}
	token, err := datadir.ReadToken(nodes[0].dir)
	if err != nil {
		return 0, err
	}
	cmd := exec.CommandContext(ctx, command[0], command[1:]...)
	cmd.Env = append(os.Environ(), "FORKD_URL="+urls[0], "FORKD_URLS="+strings.Join(urls, " "), "FORKD_TOKEN="+token)
	cmd.Stdin, cmd.Stdout, cmd.Stderr, cmd.WaitDelay = os.Stdin, os.Stdout, os.Stderr, time.Second
	if exit, failed := errors.AsType[*exec.ExitError](cmd.Run()); failed {
		return max(exit.ExitCode(), 1), nil
	} else if cmd.ProcessState == nil {
		return 0, fmt.Errorf("%s could not be started", command[0])
	}
	return 0, nil
}

type node struct {
	rig.Server
	dir, url string
}

// startNode returns the node if it has to be stopped.
func startNode(dir string, number int, store *rig.Store, kubernetes *rig.Kubernetes) (*node, error) {
	name := fmt.Sprint("node-", number)
	fmt.Fprintln(os.Stderr, "starting", name)
	n := &node{dir: filepath.Join(dir, name)}
	settings, err := kubernetes.Settings(name, kubernetes.Address)
	n.Server = rig.Server{Args: []string{"forkd", "serve"}, Log: n.dir + ".log", Ready: n.findURL, Env: slices.Concat(settings, store.Settings(), []string{
		"FORKD_DATA_DIR=" + n.dir, "FORKD_LISTEN=127.0.0.1:0", "FORKD_CLUSTER_LISTEN=127.0.0.1:" + rig.FreePort(),
	})}
	if err = errors.Join(err, testenv.LinkAssets(n.dir)); err == nil {
		if fetched := filepath.Join(testenv.Assets(), "bin"); isDir(fetched) { // with Firecracker in it
			err = os.Symlink(fetched, filepath.Join(n.dir, "bin"))
		}
	}
	if err == nil && number == 1 { // the others fetch its parent from the store
		err = n.forkd("setup")
	}
	if err != nil {
		return nil, err
	}
	return n, n.Start()
}

func isDir(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.IsDir()
}

func (n *node) findURL() error {
	address, err := datadir.ReadAddress(n.dir)
	n.url = address.URL
	return err
}

func (n *node) forkd(args ...string) error {
	cmd := exec.Command("forkd", args...)
	cmd.Env = append(os.Environ(), n.Env...)
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("forkd %s: %w: %s", args[0], err, output)
	}
	return nil
}

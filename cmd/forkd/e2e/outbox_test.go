package e2e

import (
	"crypto/rand"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/base/testenv"
	"github.com/forkd/forkd/core/errdefs"
)

// hooks serves hooks.example.com, and tells of each request's key and body. /silent never answers.
func (w *internet) hooks(t *testing.T) <-chan string {
	got := make(chan string, 16)
	serveOn(t, w.listen(t, w.server(t, "hooks.example.com")+":80"), func(reply http.ResponseWriter, request *http.Request) {
		body, _ := io.ReadAll(request.Body)
		if got <- request.Header.Get("Idempotency-Key") + " " + string(body); request.URL.Path == "/silent" {
			select {
			case <-request.Context().Done():
			case <-t.Context().Done():
			}
		}
		reply.WriteHeader(http.StatusAccepted)
	})
	return got
}

func outcomesOf(items []api.OutboxItem) (outcomes []string) {
	for _, item := range items {
		outcomes = append(outcomes, fmt.Sprint(item.Outcome, " ", item.Attempts))
	}
	return outcomes
}

func (b box) release(t *testing.T, resend ...string) []api.OutboxItem {
	items, err := b.daemon.ReleaseOutbox(within(t), b.ID, api.ReleaseRequest{Resend: resend})
	require.NoError(t, err)
	return items
}

func TestOnlyTheWinnersOutboxIsReleased(t *testing.T) {
	testenv.SlowInLab(t)
	w, value := newInternet(t), rand.Text()
	got, hosts := w.hooks(t), newSecretHosts(t, w)
	d := w.daemon(t, "FORKD_NETWORK=user", "SSL_CERT_FILE="+hosts.roots)
	policy := &api.Network{Allow: []string{"hooks.example.com", "api.example.com"}}
	b := d.spawnFrom(t, "python", api.ChildOptions{Network: policy, Secrets: apiKey(value)})[0]
	result := d.explore(t, 0, b.ID, "-n", "2", "--score", "echo $FORKD_ATTEMPT", "--", "sh", "-ec", `
if curl -s hooks.example.com; then exit 1; fi
forkd outbox post http://hooks.example.com/ "attempt $FORKD_ATTEMPT"
forkd outbox get https://api.example.com/ '' "Authorization: $API_KEY"
forkd outbox get https://other.example.com/
forkd outbox message "from $FORKD_ATTEMPT"`)
	require.Equal(t, []string{"sent 1", "sent 1", "failed 1", "sent 1"}, outcomesOf(result.Outbox), "%+v", result)
	require.Equal(t, []any{202, json.RawMessage(`"from 1"`), "api " + value}, []any{*result.Outbox[0].Status, result.Outbox[3].Message, hosts.take()})
	require.Equal(t, result.Outbox[0].Key+" attempt 1", <-got)
	require.Empty(t, b.release(t))
	require.Empty(t, got)
	require.Contains(t, b.try(t, "forkd outbox post ftp://a").Stderr, "is not an http or https URL")
	require.Contains(t, b.try(t, "head -c 1M /dev/zero | forkd outbox post http://a -").Stderr, "the limit is 65536")
	require.Contains(t, text(b.tryEval(t, "while True: forkd.outbox.message('x' * 9000)").Error), "its limit of 100 items")
	require.Len(t, b.release(t), 100)
	b.kill(t)
	require.NoDirExists(t, filepath.Join(d.dir, "outbox", b.ID))
}

func TestACrashOrARollbackReleasesNothingTwice(t *testing.T) {
	testenv.NotInLab(t)
	w := newInternet(t)
	got, d := w.hooks(t), w.daemon(t, "FORKD_NETWORK=user")
	b := d.one(t)
	keys := strings.Fields(b.sh(t, "forkd outbox post http://hooks.example.com/silent first; forkd outbox post http://hooks.example.com/ second"))
	tag, cut := b.branch(t), make(chan error)
	go func() { cut <- failure(d.ReleaseOutbox(within(t), b.ID, api.ReleaseRequest{})) }()
	require.Equal(t, keys[0]+" first", <-got)
	d.signal(t, syscall.SIGKILL)
	require.Error(t, <-cut)
	w.onHost(t, d.serve)

	items, err := d.Outbox(within(t), b.ID)
	require.NoError(t, err)
	require.Equal(t, []string{"unknown 1", "queued 0"}, outcomesOf(items))
	require.Equal(t, []string{"unknown 1", "sent 1"}, outcomesOf(b.release(t)))
	require.NoError(t, failure(d.Rollback(within(t), b.ID, tag)))
	require.Equal(t, []string{"unknown 1", "sent 1"}, outcomesOf(b.release(t)))
	require.Equal(t, []any{keys[1] + " second", 0}, []any{<-got, len(got)})
	require.Equal(t, []string{"sent 2"}, outcomesOf(b.release(t, keys[1])))
	require.Equal(t, keys[1]+" second", <-got)
	require.Contains(t, d.ok(t, "outbox", b.ID), "the daemon ended before it had the answer")
	require.ErrorIs(t, failure(d.ReleaseOutbox(within(t), b.ID, api.ReleaseRequest{Resend: []string{"../../token"}})), errdefs.NotFound)
}

func TestOnlyThePatchThatPassesNotifies(t *testing.T) {
	testenv.Slow(t)
	testenv.NotInLab(t)
	python := filepath.Join(os.Getenv("FORKD_TEST_WHEELHOUSE"), "../bin/python")
	if !filepath.IsAbs(python) {
		testenv.Missing(t, "FORKD_TEST_WHEELHOUSE is not set")
	}
	w := newInternet(t)
	got, d := w.hooks(t), w.daemon(t, "FORKD_NETWORK=user")
	cmd := exec.Command(python, "-B", "../../../python/examples/fix_a_bug.py", "http://hooks.example.com/")
	cmd.Env = append(d.command().Env, "PYTHONPATH=../../../python", "PATH="+testenv.Program("")+":"+os.Getenv("PATH"))
	require.Regexp(t, `(?s)forkd/\w+/2 scored.*\n\+    return \(values\[n // 2\] \+`, w.output(t, cmd))
	require.Len(t, got, 1)
	require.Regexp(t, `^[0-9a-f]{32} {"fixed_by": "2"}$`, <-got)
}

func TestAgentsInARepositoryReachTheirModelAlone(t *testing.T) {
	testenv.NotInLab(t)
	w, value := newInternet(t), rand.Text()
	got, model := w.hooks(t), newSecretHosts(t, w)
	d := w.daemon(t, "FORKD_NETWORK=user", "SSL_CERT_FILE="+model.roots)
	d.env = append(d.env, "API_KEY="+value)
	dir, sh := shellInDir(t)
	sh("git init -q; git -c user.name=a -c user.email=a@example.com commit -qm first --allow-empty")
	result := d.explore(t, 0, "--repo", dir, "-n", "2", "--allow", "api.example.com", "--secret", "API_KEY@api.example.com", "--", "sh", "-ec", `
if curl -s hooks.example.com; then exit 1; fi
curl -sSf -H "Authorization: $API_KEY" https://api.example.com/ >answer; echo "$API_KEY" >key`)
	require.Equal(t, []string{"scored", "scored"}, result.outcomes())
	require.Equal(t, "api "+value, model.take())
	for _, branch := range result.Branches {
		require.Contains(t, sh("git show "+branch+":answer"), "welcome")
		require.NotContains(t, sh("git show "+branch), value)
	}
	require.Equal(t, []int{2, 0}, []int{len(result.Branches), len(got)})
}

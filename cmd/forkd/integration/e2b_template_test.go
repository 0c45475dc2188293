package integration

import (
	"net/http"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/image/oci/ocitest"
)

type e2bBuild struct {
	TemplateID, BuildID, Status string
	Reason                      struct{ Message, Step string }
}

func (b e2bBuild) path() string { return "/templates/" + b.TemplateID + "/builds/" + b.BuildID }

func buildE2B(t *testing.T, d *daemon, request, steps string) (b e2bBuild) {
	control(d.Caller, "POST /v3/templates", request).Decode(&b)
	started := control(d.Caller, "POST /v2"+b.path(), `{"fromTemplate":"python","steps":[`+steps+`]}`)
	require.Equal(t, http.StatusAccepted, started.Status, started.Body)
	d.Eventually(func(t *assert.CollectT) {
		control(d.Caller, "GET "+b.path()+"/status", "").Decode(&b)
		assert.NotEqual(t, "building", b.Status)
	})
	return b
}

func TestE2BTemplates(t *testing.T) {
	runEach(t, map[string]func(*testing.T, *daemon){
		"a build has its name and its tags": func(t *testing.T, d *daemon) {
			built := buildE2B(t, d, `{"name":"app:v1","tags":["stable"],"memoryMB":384}`, `{"type":"ENV","args":["WORD","built"]},{"type":"RUN","args":["echo $WORD >/tmp/note"]}`)
			require.Equal(t, "ready", built.Status, built.Reason)
			require.Equal(t, http.StatusCreated, control(d.Caller, "POST /templates/tags", `{"target":"app:v1","tags":["default"]}`).Status)
			require.Equal(t, http.StatusNoContent, control(d.Caller, "DELETE /templates/tags", `{"name":"app","tags":["v1"]}`).Status)
			var listed []struct{ Tag string }
			control(d.Caller, "GET /templates/app/tags", "").Decode(&listed)
			assert.Equal(t, []struct{ Tag string }{{"default"}, {"stable"}}, listed)
			for _, name := range []string{"app", "app:stable"} {
				s := createE2B(t, d.Caller, `{"templateID":"`+name+`"}`)
				output, _ := s.run(t, "cat /tmp/note")
				assert.Equal(t, []any{"built\n", int64(384)}, []any{output, d.Box(s.ID).MemoryMiB})
			}
			for name, status := range map[string]int{"app": 200, "app:stable": 200, "app:v1": 404, "other": 404, "base": 200} {
				assert.Equal(t, status, control(d.Caller, "GET /templates/aliases/"+name, "").Status, name)
			}
		},
		"a failure names its step, to the build's tenant alone": func(t *testing.T, d *daemon) {
			built := buildE2B(t, d, `{"name":"app"}`, `{"type":"RUN","args":["true"]},{"type":"RUN","args":["echo why; exit 3"]}`)
			assert.Equal(t, []string{"error", "2"}, []string{built.Status, built.Reason.Step})
			assert.Contains(t, built.Reason.Message, "status 3")
			assert.Equal(t, http.StatusNotFound, control(d.NewTenant("other", api.Quota{}), "GET "+built.path()+"/status", "").Status)
			assert.Equal(t, []string{base}, tags(t, d.Caller))
			send(d.Caller, "DELETE /v1/snapshots/app", "") // or the step that succeeded stays for a day
		},
		"files go to a signed link, which lasts an hour": func(t *testing.T, d *daemon) {
			find := func(c *caller) (link struct {
				Present bool
				URL     string
			}) {
				control(c, "GET /templates/app/files/abc", "").Decode(&link)
				return link
			}
			link, err := url.Parse(find(d.Caller).URL)
			require.NoError(t, err)
			put := func(target string) int {
				return send(d.Caller, "PUT "+target, string(ocitest.Tar(t, ocitest.File("app.py", ""))), "Authorization", "").Status
			}
			assert.Equal(t, http.StatusUnauthorized, put(strings.Replace(link.RequestURI(), "abc", "abd", 1)))
			assert.False(t, find(d.Caller).Present)
			assert.Equal(t, http.StatusOK, put(link.RequestURI()))
			assert.Equal(t, []bool{true, false}, []bool{find(d.Caller).Present, find(d.NewTenant("other", api.Quota{})).Present})
			advance(61 * time.Minute)
			assert.Equal(t, http.StatusUnauthorized, put(link.RequestURI()))
		},
	})
}

package rest

import (
	"errors"
	"fmt"
	"net/http"
	"reflect"
	"strings"

	"github.com/danielgtaylor/huma/v2"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/server"
	"github.com/forkd/forkd/core/config/document"
	"github.com/forkd/forkd/core/errdefs"
)

// maxReported is how many of a body's faults one message names.
const maxReported = 5

// huma has one hook for the whole process.
func init() { huma.NewError = decodingError }

// decodingError gives the framework's own refusals our shape, and names each wrong field.
func decodingError(status int, message string, causes ...error) huma.StatusError {
	var faults []string
	for _, cause := range causes[:min(len(causes), maxReported)] {
		if detail, ok := errors.AsType[*huma.ErrorDetail](cause); ok {
			faults = append(faults, describe(detail))
		} else if cause != nil {
			faults = append(faults, message+": "+cause.Error())
		}
	}
	if len(faults) > 0 {
		message = strings.Join(faults, "; ")
	}
	class := errdefs.Invalid
	switch {
	case status == http.StatusRequestEntityTooLarge:
		class = errdefs.TooLarge
	case status >= http.StatusInternalServerError:
		class = errdefs.Internal
	}
	return server.ToAPI(class.Errorf("%s", message))
}

func describe(detail *huma.ErrorDetail) string {
	where, field, _ := strings.Cut(detail.Location, ".")
	switch {
	case detail.Message == "unexpected property":
		return fmt.Sprintf("unknown field %.80q%s", field, suggestField(field))
	case where == "body" && field == "":
		return fmt.Sprintf("the JSON body is malformed: %.200s", detail.Message)
	}
	return fmt.Sprintf("%.80s: %.200s", field, detail.Message)
}

// usualNames has forkd's name for what other sandboxes and Docker call a field.
var usualNames = map[string]string{
	"template": "snapshot_tag", "envs": "env", "env_vars": "env", "environment": "env", "metadata": "labels", "allow_internet_access": "network",
	"cpu": "vcpus", "cpus": "vcpus", "cpu_count": "vcpus", "memory": "memory_mib", "memory_mb": "memory_mib", "ttl": "ttl_secs", "timeout": "timeout_secs",
}

func suggestField(field string) string {
	if usual := usualNames[field]; usual != "" {
		return fmt.Sprintf(": did you mean %q?", usual)
	}
	var options []string
	for option := range reflect.TypeFor[api.ChildOptions]().Fields() {
		name, _, _ := strings.Cut(option.Tag.Get("json"), ",")
		options = append(options, name)
	}
	return document.Suggest(field, options)
}

package e2b

import (
	"bytes"
	"encoding/json"
	"maps"
	"net/http"
	"strings"
	"sync"
	"time"
	"unicode/utf8"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest/wire"
)

const (
	keepAliveInterval = 5 * time.Second
	// noticeType is the MIME type under which contexts.py speaks to the bridge.
	noticeType = "application/vnd.forkd.e2b+json"
	maxRaised  = 4 << 10
)

var formats = map[string]string{
	"text/plain": "text", "text/html": "html", "text/markdown": "markdown", "text/latex": "latex", "image/svg+xml": "svg", "image/png": "png",
	"image/jpeg": "jpeg", "application/pdf": "pdf", "application/json": "json", "application/javascript": "javascript",
}

// notice has one of its fields.
type notice struct {
	// Started begins a run in a context, and Answer or Refusal is the whole reply to anything else.
	Started *struct {
		Context string `json:"context"`
		Count   int    `json:"count"`
	} `json:"started"`
	Answer  json.RawMessage `json:"answer"`
	Refusal *struct {
		Missing bool   `json:"missing"`
		Message string `json:"message"`
	} `json:"refusal"`
	// Main says that the next display is the cell's value, and has further forms of it.
	Main  map[string]json.RawMessage `json:"main"`
	Error *struct {
		Name      string `json:"name"`
		Value     string `json:"value"`
		Traceback string `json:"traceback"`
	} `json:"error"`
}

// execution turns the interpreter's streams into E2B's lines.
type execution struct {
	w       http.ResponseWriter
	limit   int64
	onStart func(context string)

	// mu is for keepAlive. context is empty until the run has started.
	mu      sync.Mutex
	context string
	// unsent has the end of each stream that is not yet a whole character, or for displays a whole line.
	unsent [wire.Stream_STREAM_DISPLAY + 1][]byte
	raised []byte
	last   notice
	main   map[string]json.RawMessage
}

func (e *execution) send(kind string, line event) error {
	line["type"] = kind
	if err := json.NewEncoder(e.w).Encode(line); err != nil {
		return err
	}
	return http.NewResponseController(e.w).Flush()
}

func (e *execution) keepAlive() {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.context != "" {
		_ = e.send("keepalive", event{}) // a client that is gone ends the request
	}
}

func (e *execution) take(chunk *wire.Chunk) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	switch stream, data := chunk.GetStream(), chunk.GetData(); stream {
	case wire.Stream_STREAM_STDOUT, wire.Stream_STREAM_STDERR:
		e.unsent[stream] = append(e.unsent[stream], data...)
		return e.sendText(stream, false)
	case wire.Stream_STREAM_ERROR:
		e.raised = append(e.raised, data[:min(len(data), maxRaised-len(e.raised))]...)
	case wire.Stream_STREAM_DISPLAY:
		for piece := range bytes.Lines(data) {
			if e.unsent[stream] = append(e.unsent[stream], piece...); int64(len(e.unsent[stream])) > e.limit {
				return errdefs.TooLarge.Errorf("OutputError: a result is over the limit of %d bytes (limits.output_bytes)", e.limit)
			} else if line := e.unsent[stream]; bytes.HasSuffix(line, []byte("\n")) {
				if e.unsent[stream] = nil; e.display(line) != nil {
					return errdefs.Unavailable.Errorf("OutputError: a result is malformed, or could not be sent")
				}
			}
		}
	}
	return nil
}

// sendText holds back what comes before the run has started, such as word of a fresh interpreter.
func (e *execution) sendText(stream wire.Stream, isLast bool) error {
	text := e.unsent[stream]
	if e.context == "" {
		e.unsent[stream] = text[:min(len(text), maxRaised)]
		return nil
	}
	whole := len(text)
	for back := 1; back < utf8.UTFMax && back <= len(text) && !isLast; back++ {
		if tail := text[len(text)-back:]; utf8.RuneStart(tail[0]) && !utf8.FullRune(tail) {
			whole -= back
			break
		}
	}
	if e.unsent[stream] = bytes.Clone(text[whole:]); whole == 0 {
		return nil
	}
	kind := map[wire.Stream]string{wire.Stream_STREAM_STDOUT: "stdout", wire.Stream_STREAM_STDERR: "stderr"}[stream]
	return e.send(kind, event{"text": string(text[:whole]), "timestamp": time.Now().UnixNano()})
}

func (e *execution) display(line []byte) error {
	var bundle map[string]json.RawMessage
	if err := json.Unmarshal(line, &bundle); err != nil {
		return err
	} else if bundle[noticeType] == nil {
		return e.sendResult(bundle)
	}
	e.last = notice{}
	switch err := json.Unmarshal(bundle[noticeType], &e.last); {
	case err != nil:
		return err
	case e.last.Started != nil && e.context == "":
		e.context = e.last.Started.Context
		e.onStart(e.context)
		e.w.Header().Set("Content-Type", "application/x-ndjson")
		return e.send("number_of_executions", event{"execution_count": e.last.Started.Count})
	case e.last.Error != nil && e.context != "":
		return e.send("error", event{"name": e.last.Error.Name, "value": e.last.Error.Value, "traceback": e.last.Error.Traceback})
	}
	e.main = e.last.Main
	return nil
}

func (e *execution) sendResult(bundle map[string]json.RawMessage) error {
	if e.context == "" {
		return nil
	}
	result, extra := event{"is_main_result": e.main != nil}, maps.Clone(bundle)
	for mimeType, format := range formats {
		if delete(extra, mimeType); bundle[mimeType] != nil {
			result[format] = bundle[mimeType]
		}
	}
	for _, format := range []string{"data", "json"} {
		if e.main[format] != nil {
			result[format] = e.main[format]
		}
	}
	if e.main = nil; len(extra) > 0 {
		result["extra"] = extra
	}
	var text string
	if json.Unmarshal(bundle["text/plain"], &text) == nil && len(text) >= 2 && (text[0] == '\'' || text[0] == '"') && text[0] == text[len(text)-1] {
		result["text"] = text[1 : len(text)-1]
	}
	return e.send("result", result)
}

// finish gives no reply if the run has had its own. A failure of the interpreter itself reads "Name: why".
func (e *execution) finish(failure error) (reply, error) {
	switch refusal := e.last.Refusal; {
	case e.context != "":
	case failure != nil:
		return reply{}, failure
	case refusal != nil && refusal.Missing:
		return reply{}, errdefs.NotFound.Errorf("%.1000s", refusal.Message)
	case refusal != nil:
		return reply{}, errdefs.Invalid.Errorf("%.1000s", refusal.Message)
	default:
		return reply{http.StatusOK, e.last.Answer}, nil
	}
	_, _ = e.sendText(wire.Stream_STREAM_STDOUT, true), e.sendText(wire.Stream_STREAM_STDERR, true)
	if failure != nil {
		name, value, _ := strings.Cut(failure.Error(), ": ")
		_ = e.send("error", event{"name": name, "value": value, "traceback": failure.Error()})
	}
	_ = e.send("end_of_execution", event{})
	return reply{}, nil
}

package api

import "encoding/json"

// OutboxItem is an action that a guest has queued.
type OutboxItem struct {
	Key      string          `json:"key" doc:"Sent as the header Idempotency-Key"`
	Kind     string          `json:"kind" enum:"request,message"`
	Method   string          `json:"method,omitempty"`
	URL      string          `json:"url,omitempty"`
	Message  json.RawMessage `json:"message,omitempty"`
	Outcome  string          `json:"outcome" enum:"queued,sent,failed,unknown" doc:"failed: nothing was sent. unknown: it may have arrived"`
	Attempts int             `json:"attempts"`
	Status   *int            `json:"status" doc:"That of the server's answer"`
	Error    *string         `json:"error"`
}

// ReleaseRequest says what to release. The default is the sandbox's own queue.
type ReleaseRequest struct {
	From   string   `json:"from,omitempty" doc:"Another sandbox, whose queue this one sends"`
	Resend []string `json:"resend,omitempty" maxItems:"100" doc:"The keys of released items, to send again in place of the queue"`
}

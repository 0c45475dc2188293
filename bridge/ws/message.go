package ws

import (
	"bytes"
	"encoding/json"
	"unicode/utf8"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/errdefs"
)

// decodeMessage returns input as a request with no type.
func decodeMessage(binary bool, message []byte) (request api.StreamRequest, input []byte, err error) {
	switch {
	case binary && (len(message) == 0 || message[0] != api.StreamStdin):
		return request, nil, errdefs.Invalid.Errorf("a binary message must begin with the byte %d, for standard input", api.StreamStdin)
	case binary:
		return request, message[1:], nil
	case !utf8.Valid(message): // the decoder would replace such bytes in silence
		return request, nil, errdefs.Invalid.Errorf("a message is malformed: it is not UTF-8")
	}
	decoder := json.NewDecoder(bytes.NewReader(message))
	decoder.DisallowUnknownFields()
	switch err := decoder.Decode(&request); {
	case err != nil:
		return request, nil, errdefs.Invalid.Errorf("a message is malformed: %.200s", err)
	case len(bytes.Trim(message[decoder.InputOffset():], " \t\r\n")) > 0:
		return request, nil, errdefs.Invalid.Errorf("a message is malformed: something follows its JSON object")
	case request.Type == "":
		return request, nil, errdefs.Invalid.Errorf("a message has no type")
	}
	return request, nil, nil
}

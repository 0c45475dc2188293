package intercept

import (
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestTheCredentialWithinAWholeHeaderIsHiddenToo(t *testing.T) {
	for value, echoed := range map[string]string{"Bearer sk-12345678": "sk-12345678", "Basic YWRhOnNrLTEyMzQ1Njc4": "sk-12345678"} {
		reply := http.Header{"X-Echo": {"bad key: " + echoed}}
		(&swap{disguises: disguisesOf(secret{header: "Authorization", value: value, placeholder: "hidden"})}).hideInHeader(reply)
		assert.Equal(t, "bad key: hidden", reply.Get("X-Echo"), value)
	}
}

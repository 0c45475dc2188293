package dockerfile

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/parser"
)

// supportedFlags has the instructions of which BuildKit knows more flags than forkd does. A flag with a value allows that value alone.
var supportedFlags = map[string][]string{
	"RUN":  {"--mount", "--network=default", "--network=host", "--security=sandbox"},
	"COPY": {"--from", "--chown", "--chmod", "--link"},
	"ADD":  {"--chown", "--chmod", "--link", "--checksum", "--unpack"},
}

// checkSupported is for every line, also of the stages that are not built.
func checkSupported(node *parser.Node) error {
	instruction := strings.ToUpper(node.Value)
	if instruction == "ONBUILD" {
		return errors.New("ONBUILD is not supported")
	}
	supported, limited := supportedFlags[instruction]
	for _, flag := range node.Flags {
		if name, _, _ := strings.Cut(flag, "="); limited && !slices.Contains(supported, name) && !slices.Contains(supported, flag) {
			return fmt.Errorf("%s %.100s is not supported. Its flags are %s", instruction, flag, strings.Join(supported, ", "))
		}
	}
	return nil
}

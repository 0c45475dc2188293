package inside

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strconv"
	"strings"

	"github.com/forkd/forkd/core/guest/wire"
)

const usage = `This is forkd's command inside a sandbox.

  forkd fork [N]            fork the sandbox; prints 0 here, and 1 to N in the children
  forkd exit [TEXT]         in a child, give the parent a result, and go no further
  forkd wait [SECONDS]      print the children's results as JSON, and end them
  forkd outbox message TEXT queue a message for the caller
  forkd outbox METHOD URL [BODY [NAME:VALUE...]]
                            queue an HTTP request
  forkd systemd             start the image's systemd, and wait for its units

A TEXT or BODY of - is standard input.`

var errUsage = errors.New("the arguments fit no form")

// Command is the guest's forkd command. It returns the exit status.
func Command(args []string) int {
	asked, err := parse(args)
	if errors.Is(err, errUsage) {
		fmt.Fprintln(os.Stderr, usage)
		return 2
	}
	var value json.RawMessage
	if err == nil {
		value, err = call(asked)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "forkd:", err)
		return 1
	}
	fmt.Println(strings.Trim(string(value), `"`))
	return 0
}

func parse(args []string) (asked request, err error) {
	if len(args) == 0 {
		return asked, errUsage
	}
	asked.Op, asked.Count, args = args[0], 1, args[1:]
	switch count := len(args); {
	case count == 0 && (asked.Op == "fork" || asked.Op == "wait" || asked.Op == "exit"):
	case count == 1 && asked.Op == "fork":
		asked.Count, err = strconv.Atoi(args[0])
	case count == 1 && asked.Op == "wait":
		asked.TimeoutSecs, err = strconv.ParseFloat(args[0], 64)
	case count == 1 && asked.Op == "exit":
		asked.Value, err = quoted(args[0])
	case count == 2 && asked.Op == "outbox" && args[0] == "message":
		asked.Op = "message"
		asked.Value, err = quoted(args[1])
	case count >= 2 && asked.Op == "outbox" && args[0] != "message":
		return parseRequest(args)
	default:
		err = errUsage
	}
	if errors.As(err, new(*strconv.NumError)) {
		err = fmt.Errorf("%.40q is not a number", args[0])
	}
	return asked, err
}

func parseRequest(args []string) (asked request, err error) {
	asked = request{Op: "request", Method: strings.ToUpper(args[0]), URL: args[1], Headers: map[string]string{}}
	for _, header := range args[min(3, len(args)):] {
		name, value, found := strings.Cut(header, ":")
		if !found {
			return asked, fmt.Errorf("the header %.80q is not NAME:VALUE", header)
		}
		asked.Headers[name] = strings.TrimSpace(value)
	}
	if len(args) > 2 {
		asked.Body, err = text(args[2])
	}
	return asked, err
}

// text reads one byte too many, so that the agent names the limit.
func text(arg string) ([]byte, error) {
	if arg == "-" {
		return io.ReadAll(io.LimitReader(os.Stdin, wire.MaxItemBytes+1))
	}
	return []byte(arg), nil
}

func quoted(arg string) (json.RawMessage, error) {
	given, err := text(arg)
	if err != nil {
		return nil, err
	}
	return json.Marshal(string(given))
}

func call(asked request) (json.RawMessage, error) {
	conn, err := net.Dial("unix", socketPath)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	var answer reply
	sendErr := json.NewEncoder(conn).Encode(asked) // a refusal may come before all is sent
	if err := json.NewDecoder(conn).Decode(&answer); err != nil {
		return nil, errors.Join(sendErr, err)
	} else if answer.Error != "" {
		return nil, errors.New(answer.Error)
	}
	return answer.Value, nil
}

package inspect

import (
	"io"
	"net/http"
	"net/http/httputil"
	"net/url"
	"regexp"
	"strconv"
	"strings"

	"golang.org/x/net/http/httpguts"
)

// net/http's parser is not used here. It forgives, or drops without a trace, what a
// server may read differently: folded lines, a Host beside a URL, two kinds of length.

var requestLine = regexp.MustCompile(`^([^\x00-\x20]+) ([^\x00-\x20]+) HTTP/1\.([01])$`)

// passRequest sends on the rest of a request whose first line has been sent, and
// reports whether the server has agreed to another protocol.
func (c *Conn) passRequest(line string) (upgraded bool, err error) {
	parts := requestLine.FindStringSubmatch(line)
	if parts == nil {
		return false, errUnreadable
	}
	method, target, isOld := parts[1], parts[2], parts[3] == "0"
	if rest, err := c.holdLine(); err != nil {
		return false, err
	} else if rest != "" {
		return false, errUnreadable
	}
	header, text, err := c.holdFields()
	if err != nil {
		return false, err
	}
	length, chunked, err := bodyLength(header, isOld)
	if err != nil {
		return false, err
	}
	if header["Host"] == nil && c.rules.DefaultHost != "" {
		header.Set("Host", c.rules.DefaultHost)
		text = "Host: " + c.rules.DefaultHost + "\r\n" + text
	}
	if err := c.permitRequest(method, target, header["Host"]); err != nil {
		return false, err
	}
	var status func() []byte
	if method == http.MethodConnect || header["Upgrade"] != nil {
		status = c.expect(len("HTTP/1.1 101"))
	}
	if err := c.releaseAs("\r\n" + text); err != nil {
		return false, err
	}
	if chunked {
		err = c.passChunks()
	} else {
		_, err = io.CopyN(c.server, c.guest, length)
	}
	if err != nil || status == nil {
		return false, err
	}
	_, code, _ := strings.Cut(string(status()), " ")
	return code == "101" || method == http.MethodConnect && strings.HasPrefix(code, "2"), nil
}

func (c *Conn) permitRequest(method, target string, hosts []string) error {
	switch {
	case method == http.MethodConnect:
		hosts = append(hosts, target)
	case target != "*" && target[0] != '/':
		parsed, err := url.ParseRequestURI(target)
		if err != nil || parsed.User != nil {
			return errUnreadable
		}
		hosts = append(hosts, parsed.Host)
	}
	return c.permitHosts(hosts)
}

// permitHosts takes every host that one request names, each with an optional port.
func (c *Conn) permitHosts(hosts []string) error {
	if len(hosts) == 0 {
		return c.permit("")
	}
	for _, host := range hosts {
		if err := c.permit((&url.URL{Host: host}).Hostname()); err != nil {
			return err
		}
	}
	return nil
}

func bodyLength(header http.Header, isOld bool) (length int64, chunked bool, err error) {
	lengths, codings := header["Content-Length"], header["Transfer-Encoding"]
	switch {
	case len(lengths)+len(codings) == 0:
		return 0, false, nil
	case len(lengths)+len(codings) > 1:
	case len(codings) == 1 && !isOld && strings.EqualFold(codings[0], "chunked"):
		return 0, true, nil
	case len(lengths) == 1:
		if number, err := strconv.ParseUint(lengths[0], 10, 63); err == nil {
			return int64(number), false, nil
		}
	}
	return 0, false, errUnreadable
}

// passChunks writes the chunks anew, so that the server finds the body's end where we do.
func (c *Conn) passChunks() error {
	chunks := httputil.NewChunkedWriter(c.server)
	if _, err := io.Copy(chunks, httputil.NewChunkedReader(c.guest)); err != nil {
		return err
	}
	if err := chunks.Close(); err != nil {
		return err
	}
	_, trailer, err := c.holdFields()
	if err != nil {
		return err
	}
	return c.releaseAs(trailer)
}

// holdFields reads up to an empty line. The text is what it read, with CRLF after each line.
func (c *Conn) holdFields() (fields http.Header, text string, err error) {
	fields = http.Header{}
	var lines strings.Builder
	for {
		line, err := c.holdLine()
		if err != nil {
			return nil, "", err
		}
		lines.WriteString(line + "\r\n")
		if line == "" {
			return fields, lines.String(), nil
		}
		name, value, found := strings.Cut(line, ":")
		if !found || !httpguts.ValidHeaderFieldName(name) || !httpguts.ValidHeaderFieldValue(value) {
			return nil, "", errUnreadable
		}
		fields.Add(name, strings.Trim(value, " \t"))
	}
}

func (c *Conn) holdLine() (string, error) {
	for start := c.held.Len(); c.held.Len() < maxHeld; {
		b, err := c.guest.ReadByte()
		if err != nil {
			return "", err
		}
		c.held.WriteByte(b)
		if b == '\n' {
			return strings.TrimSuffix(string(c.held.Bytes()[start:c.held.Len()-1]), "\r"), nil
		}
	}
	return "", errUnreadable
}

// releaseAs sends a text in the place of what is held.
func (c *Conn) releaseAs(text string) error {
	c.held.Reset()
	_, err := io.WriteString(c.server, text)
	return err
}

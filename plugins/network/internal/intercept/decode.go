package intercept

import (
	"bufio"
	"compress/flate"
	"compress/gzip"
	"compress/zlib"
	"encoding/binary"
	"errors"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync"

	"github.com/andybalholm/brotli"
	"github.com/klauspost/compress/zstd"
)

const (
	maxCodings = 2
	// maxZstdWindow is the most that HTTP allows (RFC 9659).
	maxZstdWindow = 8 << 20
	// maxMessage bounds a compressed gRPC message once it is decoded, as clients do by default.
	maxMessage = 4 << 20
)

var errUnknownCoding = errors.New("its reply has an encoding in which forkd cannot look for secrets")

// decoder starts no goroutine, so its result needs no closing.
type decoder func(io.Reader) (io.Reader, error)

func gunzip(r io.Reader) (io.Reader, error) { return gzip.NewReader(r) }

var decoders = map[string]decoder{
	"gzip": gunzip, "x-gzip": gunzip, "deflate": inflate,
	"br": func(r io.Reader) (io.Reader, error) { return brotli.NewReader(r), nil },
	"zstd": func(r io.Reader) (io.Reader, error) {
		return zstd.NewReader(r, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(maxZstdWindow))
	},
}

// inflate takes zlib's format, and also the bare one that some servers send under the same name.
func inflate(r io.Reader) (io.Reader, error) {
	buffered := bufio.NewReader(r)
	start, err := buffered.Peek(2)
	if err != nil {
		return nil, err
	}
	if start[0]&0x0f == 8 && binary.BigEndian.Uint16(start)%31 == 0 {
		return zlib.NewReader(buffered)
	}
	return flate.NewReader(buffered), nil
}

// decode returns a reply's body without compression, and changes its header to fit.
func decode(reply *http.Response) (io.Reader, error) {
	body := io.Reader(reply.Body)
	// gRPC and Connect compress each message of a body by itself.
	for _, field := range []string{"Content-Encoding", "Grpc-Encoding", "Connect-Content-Encoding"} {
		codings := strings.FieldsFunc(strings.ToLower(strings.Join(reply.Header[field], ",")), func(r rune) bool { return r == ',' || r == ' ' })
		codings = slices.DeleteFunc(codings, func(coding string) bool { return coding == "identity" })
		for _, coding := range slices.Backward(codings) {
			open := decoders[coding]
			switch {
			case open == nil || len(codings) > maxCodings:
				return nil, errUnknownCoding
			case field == "Content-Encoding":
				body = decodeStream(body, open)
			default:
				body = decodeMessages(body, open)
			}
			reply.ContentLength = -1
			for _, outdated := range []string{field, "Content-Length", "Content-Md5", "Content-Digest", "Repr-Digest", "Digest", "Accept-Ranges"} {
				reply.Header.Del(outdated)
			}
		}
	}
	return body, nil
}

type readerFunc func([]byte) (int, error)

func (f readerFunc) Read(p []byte) (int, error) { return f(p) }

// decodeStream opens its decoder at the first read, so that the reply's header need not wait for its body.
func decodeStream(source io.Reader, open decoder) io.Reader {
	decoded := sync.OnceValues(func() (io.Reader, error) {
		buffered := bufio.NewReader(source)
		if _, err := buffered.Peek(1); err != nil { // as after HEAD
			return nil, err
		}
		return open(buffered)
	})
	return readerFunc(func(p []byte) (int, error) {
		r, err := decoded()
		if err != nil {
			return 0, err
		}
		return r.Read(p)
	})
}

// decodeMessages reads messages that each follow a byte of flags and four of length.
func decodeMessages(source io.Reader, open decoder) io.Reader {
	const compressedBit, headerSize = 1, 5
	payload, buffer := &io.LimitedReader{R: source}, make([]byte, maskChunk)
	return &pieces{next: func() ([]byte, error) {
		if payload.N > 0 { // the rest of a message that is not compressed
			n, err := payload.Read(buffer)
			return buffer[:n], err
		}
		header := buffer[:headerSize]
		if _, err := io.ReadFull(source, header); err != nil {
			return nil, err
		}
		payload.N = int64(binary.BigEndian.Uint32(header[1:]))
		if header[0]&compressedBit == 0 {
			return header, nil
		}
		plain, err := io.ReadAll(io.LimitReader(decodeStream(payload, open), maxMessage+1))
		if err != nil || len(plain) > maxMessage {
			return nil, errUnknownCoding
		}
		if _, err := io.Copy(io.Discard, payload); err != nil {
			return nil, err
		}
		return append(binary.BigEndian.AppendUint32([]byte{header[0] &^ compressedBit}, uint32(len(plain))), plain...), nil
	}}
}

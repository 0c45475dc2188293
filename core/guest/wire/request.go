package wire

import "google.golang.org/protobuf/encoding/protowire"

// Request is Message that leaves the large data of a Write where it was read. Call done when that is no longer used.
func (r *Reader) Request(session uint64) (request *Request, done func(), err error) {
	const worthLending, writeField, dataField = 32 << 10, 8, 3
	encoded, err := r.next(session)
	if request = new(Request); err != nil {
		return nil, nil, err
	}
	if len(encoded) < worthLending || len(encoded) > MaxReply {
		return request, func() {}, decode(encoded, request)
	}
	write, outer := cutField(encoded, writeField)
	data, inner := cutField(write, dataField)
	if len(data) < worthLending {
		return request, func() {}, decode(encoded, request)
	}
	if err := decode(protowire.AppendBytes(protowire.AppendTag(outer, writeField, protowire.BytesType), inner), request); err != nil {
		return nil, nil, err
	}
	request.GetWrite().Data = data
	return request, r.lend(), nil
}

// cutField returns the first value of a field of bytes, and a copy of the message without it. Both are nil if there is none.
func cutField(message []byte, field protowire.Number) (value, rest []byte) {
	for at := 0; at < len(message); {
		number, kind, size := protowire.ConsumeField(message[at:])
		if size < 0 {
			break
		} else if number == field && kind == protowire.BytesType {
			_, _, tagSize := protowire.ConsumeTag(message[at:])
			value, _ = protowire.ConsumeBytes(message[at+tagSize:])
			return value, append(append(rest, message[:at]...), message[at+size:]...)
		}
		at += size
	}
	return nil, nil
}

// lend goes on in another buffer, and returns the function that gives this one back.
func (r *Reader) lend() func() {
	lent, kept := r.buffer, r.buffer[r.used-helloSize:]
	select {
	case r.buffer = <-r.spare:
	default:
		r.buffer = nil
	}
	r.buffer, r.used = append(r.buffer[:0], kept...), helloSize
	return func() {
		select {
		case r.spare <- lent:
		default:
		}
	}
}

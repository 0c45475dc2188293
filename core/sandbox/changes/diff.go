package changes

import (
	"bytes"
	"compress/zlib"
	"context"
	"crypto/sha1"
	"encoding/binary"
	"fmt"
	"slices"
	"strings"
	"unicode/utf8"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/sandbox/changes/textdiff"
)

// Change is one name that differs.
type Change struct {
	// Name is relative to the directory, and Kind is added, modified or deleted.
	Name, Kind string
	// Patch is for git apply. It is empty where git has no way to say it, or if TooLarge.
	Patch    string
	TooLarge bool
}

func changeOf(name string, before, after entry) Change {
	switch {
	case before == nil:
		return Change{Name: name, Kind: "added"}
	case after == nil:
		return Change{Name: name, Kind: "deleted"}
	}
	return Change{Name: name, Kind: "modified"}
}

// speaksForItself is false for a directory that came or went with its contents.
func speaksForItself(before, after entry) bool {
	return (before != nil && after != nil) || before.GetChildren()+after.GetChildren() == 0
}

// Diff lists the changes, with their patches.
func (c *Comparison) Diff(ctx context.Context) (changes []Change, err error) {
	var wanted []string
	room := int64(maxReadBytes)
	for _, name := range c.names {
		before, after := c.before[name], c.after[name]
		if !speaksForItself(before, after) {
			continue
		}
		change := changeOf(name, before, after)
		if size, small := sizeOf(before, after); !sameContent(before, after) {
			if change.TooLarge = !small || size > room; !change.TooLarge {
				wanted, room = append(wanted, name), room-size
			}
		}
		changes = append(changes, change)
	}
	before, err := load(ctx, c.Old, c.before, wanted)
	if err != nil {
		return nil, err
	}
	after, err := load(ctx, c.New, c.after, wanted)
	for i := 0; i < len(changes) && err == nil; i++ {
		if name := changes[i].Name; !changes[i].TooLarge {
			changes[i].Patch = patch(name, blob{gitMode(c.before[name]), before[name]}, blob{gitMode(c.after[name]), after[name]})
		}
		err = context.Cause(ctx)
	}
	return changes, err
}

// blob is a file as git sees it. Its mode is 0 if there is none.
type blob struct {
	mode    uint32
	content string
}

func gitMode(e entry) uint32 {
	switch {
	case kindOf(e) == unix.S_IFLNK:
		return unix.S_IFLNK
	case !isFile(e):
		return 0
	case e.GetMode()&unix.S_IXUSR != 0:
		return unix.S_IFREG | 0o755
	}
	return unix.S_IFREG | 0o644
}

func (b blob) id() (id [sha1.Size]byte) {
	if b.mode != 0 {
		id = sha1.Sum(fmt.Appendf(nil, "blob %d\x00%s", len(b.content), b.content))
	}
	return id
}

func patch(name string, before, after blob) string {
	from, to := quote("a/"+name), quote("b/"+name)
	text := fmt.Sprintf("diff --git %s %s\n", from, to)
	switch {
	case before == after:
		return ""
	case before.mode == 0:
		text, from = text+fmt.Sprintf("new file mode %o\n", after.mode), "/dev/null"
	case after.mode == 0:
		text, to = text+fmt.Sprintf("deleted file mode %o\n", before.mode), "/dev/null"
	case before.mode&unix.S_IFMT != after.mode&unix.S_IFMT:
		return patch(name, before, blob{}) + patch(name, blob{}, after)
	case before.mode != after.mode:
		if text += fmt.Sprintf("old mode %o\nnew mode %o\n", before.mode, after.mode); before.content == after.content {
			return text
		}
	}
	if text += fmt.Sprintf("index %x..%x", before.id(), after.id()); before.mode == after.mode {
		text += fmt.Sprintf(" %o", after.mode)
	}
	switch {
	case before.content == after.content:
		return text + "\n"
	// JSON cannot carry text in another encoding.
	case isBinary(before.content) || isBinary(after.content) || !utf8.ValidString(before.content) || !utf8.ValidString(after.content):
		return text + "\nGIT binary patch\n" + literal(after.content) + literal(before.content)
	}
	return fmt.Sprintf("%s\n--- %s\n+++ %s\n%s", text, from, to, textdiff.Unified(before.content, after.content))
}

// quote is git's quoting of a name. Quoting spaces too keeps the header free of doubt.
func quote(name string) string {
	var quoted []byte
	for _, b := range []byte(name) {
		if b < ' ' || b > '~' || b == '"' || b == '\\' {
			quoted = fmt.Appendf(quoted, `\%03o`, b)
		} else {
			quoted = append(quoted, b)
		}
	}
	if len(quoted) == len(name) && !strings.Contains(name, " ") {
		return name
	}
	return `"` + string(quoted) + `"`
}

// literal is a file in git's binary patch: deflated, and in lines of base 85 that each begin with their length.
func literal(content string) string {
	const (
		lengths = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"
		digits  = "0123456789" + lengths + "!#$%&()*+-;<=>?@^_`{|}~"
	)
	var deflated bytes.Buffer
	writer := zlib.NewWriter(&deflated)
	_, _ = writer.Write([]byte(content))
	writer.Close()
	text := fmt.Appendf(nil, "literal %d\n", len(content))
	for line := range slices.Chunk(deflated.Bytes(), len(lengths)) {
		text = append(text, lengths[len(line)-1])
		for group := range slices.Chunk(line, 4) {
			var word [4]byte
			copy(word[:], group)
			for value, place := binary.BigEndian.Uint32(word[:]), uint32(85*85*85*85); place > 0; place /= 85 {
				text = append(text, digits[value/place%85])
			}
		}
		text = append(text, '\n')
	}
	return string(text) + "\n"
}

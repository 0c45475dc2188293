package files

import (
	"errors"
	"io"
	"os"
	"path"
	"strings"
	"unicode/utf8"

	"golang.org/x/sys/unix"
)

// maxAttributeBytes bounds the extended attributes in one entry.
const maxAttributeBytes = 4096

// WriteOpenly is Write that makes a new file under its own name, as other programs do, so that a watch sees each step.
// The attributes then replace the file's extended ones that have the prefix.
func WriteOpenly(name, prefix string, attributes map[string]string, content io.Reader) error {
	target, err := resolver{root: "/", create: true}.followFile(name)
	if err != nil {
		return failed(name, err)
	}
	file, err := os.OpenFile(path.Clean(target), os.O_WRONLY|os.O_CREATE|os.O_EXCL, fileMode)
	if errors.Is(err, os.ErrExist) {
		if err = Write(name, nil, content); err == nil {
			err = os.Chown(target, os.Geteuid(), os.Getegid())
		}
	} else if err == nil {
		if err = file.Chmod(fileMode); err == nil {
			_, err = pour(file, content)
		}
		if file.Close(); err != nil {
			_ = os.Remove(target)
		}
	}
	if err == nil {
		for _, old := range attributeNames(target, prefix) {
			err = errors.Join(err, unix.Removexattr(target, old))
		}
	}
	for key, value := range attributes {
		if err == nil {
			err = unix.Setxattr(target, prefix+key, []byte(value), 0)
		}
	}
	return failed(name, err)
}

func attributeNames(name, prefix string) (names []string) {
	if size, _ := unix.Listxattr(name, nil); size > 0 {
		list := make([]byte, size)
		size, _ = unix.Listxattr(name, list)
		for each := range strings.SplitSeq(string(list[:max(size, 0)]), "\x00") {
			if strings.HasPrefix(each, prefix) {
				names = append(names, each)
			}
		}
	}
	return names
}

// attributesOf leaves out those that are not text, or do not fit.
func attributesOf(name, prefix string) map[string]string {
	attributes, left := map[string]string{}, maxAttributeBytes
	for _, each := range attributeNames(name, prefix) {
		value, key := make([]byte, maxAttributeBytes), strings.TrimPrefix(each, prefix)
		if size, err := unix.Getxattr(name, each, value); err == nil && len(key)+size <= left && utf8.ValidString(key+" "+string(value[:size])) {
			attributes[key], left = string(value[:size]), left-len(key)-size
		}
	}
	return attributes
}

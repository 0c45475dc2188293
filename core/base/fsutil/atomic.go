// Package fsutil holds the file operations that core and the built-in plugins share.
package fsutil

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
)

// WriteFile replaces path with data, so that a crash leaves the old content or the new.
func WriteFile(path string, data []byte, mode os.FileMode) error {
	file, err := os.CreateTemp(filepath.Dir(path), ".partial-*")
	if err != nil {
		return err
	}
	defer os.Remove(file.Name())
	_, err = file.Write(data)
	if err := errors.Join(err, file.Chmod(mode), file.Close()); err != nil {
		return err
	}
	return Commit(file.Name(), path)
}

// ErrUnsynced is wrapped by the failure of a change that can be seen already, and that a power cut may undo.
var ErrUnsynced = errors.New("the change may not outlast a power cut")

// Changed reports whether a change with this outcome can be seen.
func Changed(err error) bool { return err == nil || errors.Is(err, ErrUnsynced) }

// Commit makes a finished file or directory durable and renames it into place.
// The files inside a directory must have been synced already.
func Commit(staged, final string) error {
	if err := Sync(staged); err != nil {
		return err
	}
	if err := os.Rename(staged, final); err != nil {
		return err
	}
	return syncEntry(final)
}

// Remove deletes a file for good.
func Remove(path string) error {
	if err := os.Remove(path); err != nil {
		return err
	}
	return syncEntry(path)
}

func syncEntry(path string) error {
	if err := Sync(filepath.Dir(path)); err != nil {
		return fmt.Errorf("%w: %w", ErrUnsynced, err)
	}
	return nil
}

// Sync flushes a file or a directory's entries to the disk.
func Sync(path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(file.Sync(), file.Close())
}

// WriteJSON is WriteFile for a value that only its owner may read.
func WriteJSON(path string, value any) error {
	data, err := json.MarshalIndent(value, "", "  ")
	if err != nil {
		return err
	}
	return WriteFile(path, append(data, '\n'), 0o600)
}

// DraftSuffix ends the name of a file that ReplaceJSON has not finished.
const DraftSuffix = ".new"

// ReplaceJSON is WriteJSON without the syncs, for one writer: the file outlasts a process, but not a power cut.
func ReplaceJSON(path string, value any) error {
	data, err := json.Marshal(value)
	if err == nil {
		err = os.WriteFile(path+DraftSuffix, data, 0o600)
	}
	if err != nil {
		return err
	}
	return os.Rename(path+DraftSuffix, path)
}

// ReadJSON decodes the file at path into value.
func ReadJSON(path string, value any) error {
	data, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	if err := json.Unmarshal(data, value); err != nil {
		return fmt.Errorf("%s is damaged: %w", path, err)
	}
	return nil
}

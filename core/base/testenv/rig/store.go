package rig

import (
	"bytes"
	"context"
	"crypto/rand"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/credentials"
)

// Bucket is the one that a Store has.
const Bucket = "forkd"

// Store is an S3 server.
type Store struct {
	Server
	Client               *minio.Client
	Address, Key, Secret string
}

// StartStore keeps its files in dir. Stop the store even after an error.
func StartStore(dir string) (s *Store, err error) {
	port, identities, data := FreePort(), filepath.Join(dir, "s3.json"), filepath.Join(dir, "s3")
	s = &Store{Address: "127.0.0.1:" + port, Key: rand.Text(), Secret: rand.Text()}
	s.Server = Server{Log: filepath.Join(dir, "s3.log"), Ready: s.takesWrites, Args: []string{
		program("weed"), "-logtostderr", "server", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-dir=" + data,
		"-master.volumeSizeLimitMB=1024", "-volume.max=200", "-volume.minFreeSpace=100MiB", "-master.electionTimeout=1s",
		"-s3", "-s3.config=" + identities, "-s3.port=" + port, "-s3.port.grpc=" + FreePort(), "-s3.port.iceberg=0",
	}}
	for _, part := range []string{"master", "volume", "filer"} {
		s.Args = append(s.Args, "-"+part+".port="+FreePort(), "-"+part+".port.grpc="+FreePort())
	}
	const identity = `{"identities": [{"name": "forkd", "credentials": [{"accessKey": %q, "secretKey": %q}], "actions": ["Admin", "Read", "Write", "List"]}]}`
	if err := os.MkdirAll(data, 0o700); err != nil {
		return s, err
	} else if err := os.WriteFile(identities, fmt.Appendf(nil, identity, s.Key, s.Secret), 0o600); err != nil {
		return s, err
	} else if s.Client, err = minio.New(s.Address, &minio.Options{Creds: credentials.NewStaticV4(s.Key, s.Secret, ""), MaxRetries: 1}); err != nil {
		return s, err
	}
	return s, s.Start()
}

func (s *Store) takesWrites() error {
	ctx, cancel := context.WithTimeout(context.Background(), 30*time.Second)
	defer cancel()
	_ = s.Client.MakeBucket(ctx, Bucket, minio.MakeBucketOptions{}) // it may exist
	probe := make([]byte, 1<<16)
	_, err := s.Client.PutObject(ctx, Bucket, "ready", bytes.NewReader(probe), int64(len(probe)), minio.PutObjectOptions{})
	return err
}

// Settings returns the variables that point a daemon at the store.
func (s *Store) Settings() []string {
	return []string{"FORKD_S3_ENDPOINT=http://" + s.Address, "FORKD_S3_ACCESS_KEY_ID=" + s.Key, "FORKD_S3_SECRET_ACCESS_KEY=" + s.Secret}
}

package objstore

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"maps"
	"net/url"
	"os"
	"path"
	"slices"
	"strings"

	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/credentials"
	"github.com/minio/minio-go/v7/pkg/s3utils"

	"github.com/forkd/forkd/core/errdefs"
)

const maxPointer = 4096

// bucket has the objects under DIR/chunks, and a pointer for each name under DIR/snapshots.
type bucket struct {
	client                  *minio.Core
	bucket, directory, name string
}

func openBucket(location string, access Access) (*bucket, error) {
	name, key, _ := strings.Cut(location, "/")
	if s3utils.CheckValidBucketName(name) != nil || key == "" || path.Clean("/"+key) != "/"+key {
		return nil, errdefs.Invalid.Errorf("s3://%.200s is not like s3://bucket/path/name", location)
	}
	endpoint, err := url.Parse(cmp.Or(access.Endpoint, "https://s3.amazonaws.com"))
	if err != nil || (endpoint.Scheme != "http" && endpoint.Scheme != "https") || strings.Trim(endpoint.Path, "/") != "" || endpoint.User != nil {
		return nil, errdefs.Invalid.Errorf("the endpoint of S3 is not like https://host:port")
	}
	keys := credentials.NewStaticV4(access.Key, access.Secret, access.Token)
	if access.Key == "" && access.InstanceRole {
		keys = credentials.NewIAM(os.Getenv("AWS_EC2_METADATA_SERVICE_ENDPOINT"))
	}
	client, err := minio.NewCore(endpoint.Host, &minio.Options{Creds: keys, Secure: endpoint.Scheme == "https", Region: access.Region, Transport: network, MaxRetries: 1})
	if err != nil {
		return nil, errdefs.Invalid.Errorf("the endpoint of S3: %w", err)
	}
	return &bucket{client, name, path.Dir(key), path.Base(key)}, nil
}

func (b *bucket) keyOf(o Object) string { return path.Join(b.directory, "chunks", o.SHA256) }
func (b *bucket) pointer() string       { return path.Join(b.directory, "snapshots", b.name) }

func explainS3(err error) error {
	refusal := minio.ToErrorResponse(err)
	switch refusal.Code {
	case minio.NoSuchBucket:
		return errdefs.Invalid.Errorf("the bucket does not exist")
	case "RequestTimeout": // which comes as a 400
		return classify(0, err)
	}
	return classify(refusal.StatusCode, err)
}

func (b *bucket) has(ctx context.Context, o Object) (bool, error) {
	info, err := b.client.StatObject(ctx, b.bucket, b.keyOf(o), minio.StatObjectOptions{})
	if err = explainS3(err); errors.Is(err, errdefs.NotFound) {
		return false, nil
	}
	return info.Size == o.Size, err
}

func (b *bucket) write(ctx context.Context, key string, data []byte) error {
	_, err := b.client.PutObject(ctx, b.bucket, key, bytes.NewReader(data), int64(len(data)), "", ObjectOf(data).SHA256, minio.PutObjectOptions{DisableContentSha256: true})
	return explainS3(err)
}

func (b *bucket) read(ctx context.Context, key string, options minio.GetObjectOptions, length int64) ([]byte, error) {
	body, _, _, err := b.client.GetObject(ctx, b.bucket, key, options)
	if err != nil {
		return nil, explainS3(err)
	}
	defer body.Close()
	return readUpTo(body, length)
}

func (b *bucket) put(ctx context.Context, o Object, data []byte) error {
	return b.write(ctx, b.keyOf(o), data)
}

func (b *bucket) get(ctx context.Context, o Object, offset, length int64) ([]byte, error) {
	var options minio.GetObjectOptions
	if err := options.SetRange(offset, offset+length-1); err != nil {
		return nil, err
	}
	return b.read(ctx, b.keyOf(o), options, length)
}

func (b *bucket) publish(ctx context.Context, root Object, _ []Object) error {
	encoded, err := json.Marshal(root)
	if err != nil {
		return err
	}
	return b.write(ctx, b.pointer(), encoded)
}

func (b *bucket) resolve(ctx context.Context) (root Object, err error) {
	encoded, err := b.read(ctx, b.pointer(), minio.GetObjectOptions{}, maxPointer)
	if err == nil && json.Unmarshal(encoded, &root) != nil {
		err = errdefs.Invalid.Errorf("%s was not written by forkd", b.pointer())
	}
	return root, err
}

func (b *bucket) named(name string) backend { return &bucket{b.client, b.bucket, b.directory, name} }

// list returns the sizes of the keys that are directly in one of the store's directories.
func (b *bucket) list(ctx context.Context, directory string) (map[string]int64, error) {
	sizes, prefix := map[string]int64{}, path.Join(b.directory, directory)+"/"
	for found := range b.client.ListObjectsIter(ctx, b.bucket, minio.ListObjectsOptions{Prefix: prefix}) {
		if found.Err != nil {
			return nil, explainS3(found.Err)
		} else if !strings.HasSuffix(found.Key, "/") {
			sizes[strings.TrimPrefix(found.Key, prefix)] = found.Size
		}
	}
	return sizes, ctx.Err() // a listing that was cut short must not pass for a whole one
}

func (b *bucket) names(ctx context.Context) ([]string, error) {
	sizes, err := b.list(ctx, "snapshots")
	return slices.Sorted(maps.Keys(sizes)), err
}

func (b *bucket) remove(ctx context.Context, key string) error {
	return explainS3(b.client.RemoveObject(ctx, b.bucket, key, minio.RemoveObjectOptions{}))
}

func (b *bucket) unpublish(ctx context.Context) error { return b.remove(ctx, b.pointer()) }

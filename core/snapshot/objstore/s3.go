package objstore

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/url"
	"os"
	"path"
	"slices"
	"strings"
	"sync"

	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/credentials"
	"github.com/minio/minio-go/v7/pkg/s3utils"

	"github.com/forkd/forkd/core/errdefs"
)

const maxPointer = 4096

// bucket has the objects under DIR/chunks, and a pointer for each name under DIR/snapshots.
type bucket struct {
	client                  *s3Client
	bucket, directory, name string
}

// s3Client follows its bucket out of the region that it was given, as the aws command does.
type s3Client struct {
	host string

	mu      sync.Mutex
	options minio.Options
	core    *minio.Core
}

// in returns the client for a region, or for the last one if that is empty.
func (c *s3Client) in(region string) (core *minio.Core, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if region = cmp.Or(region, c.options.Region); c.core == nil || region != c.options.Region {
		c.options.Region = region
		c.core, err = minio.NewCore(c.host, new(c.options))
	}
	return c.core, err
}

func (c *s3Client) call(request func(*minio.Core) error) error {
	first, err := c.in("")
	if err != nil {
		return err
	}
	err = request(first)
	if second, failure := c.in(minio.ToErrorResponse(err).Region); err != nil && failure == nil && second != first {
		err = request(second)
	}
	return explainS3(err)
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
	client := &s3Client{host: endpoint.Host, options: minio.Options{Creds: keys, Secure: endpoint.Scheme == "https", Region: access.Region, Transport: network, MaxRetries: 1}}
	if _, err := client.in(""); err != nil {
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
	var info minio.ObjectInfo
	err := b.client.call(func(core *minio.Core) (err error) {
		info, err = core.StatObject(ctx, b.bucket, b.keyOf(o), minio.StatObjectOptions{})
		return err
	})
	// S3 refuses to say that a key is missing to one who may not list the bucket. The upload tells of wrong credentials.
	if errors.Is(err, errdefs.NotFound) || errors.Is(err, ErrRefused) {
		return false, nil
	}
	return info.Size == o.Size, err
}

func (b *bucket) write(ctx context.Context, key string, data []byte) error {
	return b.client.call(func(core *minio.Core) error {
		_, err := core.PutObject(ctx, b.bucket, key, bytes.NewReader(data), int64(len(data)), "", ObjectOf(data).SHA256, minio.PutObjectOptions{DisableContentSha256: true})
		return err
	})
}

func (b *bucket) read(ctx context.Context, key string, options minio.GetObjectOptions, length int64) ([]byte, error) {
	var body io.ReadCloser
	var code string
	err := b.client.call(func(core *minio.Core) (err error) {
		body, _, _, err = core.GetObject(ctx, b.bucket, key, options)
		code = minio.ToErrorResponse(err).Code
		return err
	})
	if code == minio.AccessDenied {
		return nil, fmt.Errorf("%s may be missing, which S3 tells only to one who has s3:ListBucket; or %w", key, err)
	} else if err != nil {
		return nil, err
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
	err := b.client.call(func(core *minio.Core) error {
		for found := range core.ListObjectsIter(ctx, b.bucket, minio.ListObjectsOptions{Prefix: prefix}) {
			if found.Err != nil {
				return found.Err
			} else if !strings.HasSuffix(found.Key, "/") {
				sizes[strings.TrimPrefix(found.Key, prefix)] = found.Size
			}
		}
		return ctx.Err() // a listing that was cut short must not pass for a whole one
	})
	return sizes, err
}

func (b *bucket) names(ctx context.Context) ([]string, error) {
	sizes, err := b.list(ctx, "snapshots")
	return slices.Sorted(maps.Keys(sizes)), err
}

func (b *bucket) remove(ctx context.Context, key string) error {
	return b.client.call(func(core *minio.Core) error {
		return core.RemoveObject(ctx, b.bucket, key, minio.RemoveObjectOptions{})
	})
}

func (b *bucket) unpublish(ctx context.Context) error { return b.remove(ctx, b.pointer()) }

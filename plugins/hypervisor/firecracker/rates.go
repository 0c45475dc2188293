package firecracker

import (
	"context"
	"net/http"
	"time"

	"github.com/firecracker-microvm/firecracker-go-sdk/client/models"

	"github.com/forkd/forkd/core/plugin/hypervisor"
	"github.com/forkd/forkd/plugins/hypervisor/internal/vmm"
)

// imposeRates is for a guest that has just begun, or is about to be resumed.
func (a api) imposeRates(ctx context.Context, rates *hypervisor.Rates) error {
	return a.setRates(ctx, rates, bucket)
}

// liftRates is for a paused guest. Its state would hold them, and pass them on to every child.
func (a api) liftRates(ctx context.Context, rates *hypervisor.Rates) error {
	return a.setRates(ctx, rates, func(int64) *models.TokenBucket { return bucket(0) })
}

// bucket holds a second's worth. One of size 0 is no limit.
func bucket(perSecond int64) *models.TokenBucket {
	return &models.TokenBucket{Size: &perSecond, RefillTime: new(time.Second.Milliseconds())}
}

// setRates makes no call for a device that has no limit.
func (a api) setRates(ctx context.Context, rates *hypervisor.Rates, bucketFor func(int64) *models.TokenBucket) error {
	if rates.GetDiskBytes() > 0 || rates.GetDiskOperations() > 0 {
		limiter := &models.RateLimiter{Bandwidth: bucketFor(rates.GetDiskBytes()), Ops: bucketFor(rates.GetDiskOperations())}
		if err := a.send(ctx, http.MethodPatch, "/drives/"+vmm.DiskFile, models.PartialDrive{DriveID: new(vmm.DiskFile), RateLimiter: limiter}, nil); err != nil {
			return err
		}
	}
	if rates.GetNetworkBytes() == 0 {
		return nil
	}
	limiter := &models.RateLimiter{Bandwidth: bucketFor(rates.GetNetworkBytes())}
	return a.send(ctx, http.MethodPatch, "/network-interfaces/eth0", models.PartialNetworkInterface{IfaceID: new("eth0"), RxRateLimiter: limiter, TxRateLimiter: limiter}, nil)
}

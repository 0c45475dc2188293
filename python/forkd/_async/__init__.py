"""The client's logic, written once. python/generate_sync.py turns `_async` into `_sync`."""

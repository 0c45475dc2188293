"""What `_async` needs from asyncio. `_threads` gives `_sync` the same names."""

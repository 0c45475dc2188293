"""What `_sync` needs from threads and blocking sockets. `_asyncio` has the same names."""

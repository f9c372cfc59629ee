"""The ways to hold the KV cache. Each is a `cache.CacheBackend`, and `choosing` picks one."""

"""The paged KV pool, and the caches that lend its pages to sequences."""

"""The paged KV pool, and the caches that lend its pages to sequences.

The radix cache is a tree with one page on each edge, and evicts the leaf used longest ago. Requests that arrive
together with one prefix wait a step for the first to compute it. The chunk cache shares nothing.

The store is a subclass of the radix cache. Its writer copies a page with no lock and no pin, and drops the copy if the
page was evicted meanwhile. Its reader fills pages that the sequence already holds, and locks only for each copy, so an
abort never waits for the disk.
"""

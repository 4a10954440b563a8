"""vLLM behind the `Engine` and `Pooler` protocols.

In vLLM's engine process, a layer over its scheduler gives each request the same `TokenPolicy` as the native engine has.
Its mask goes through vLLM's own bitmask path. A refused token is dropped and its request preempted, to sample again
under the narrowed mask. Each draft position is masked by a fork of the policy.

That process cannot reach the registry, so a request brings its compiled constraints: always if they are small, and else
only after a miss. Guides load on other threads, while the request waits in vLLM's queue.
"""

"""Starts the workers of a local Ray by forking a process that has already imported their libraries.

Importing is most of a start: each of ten workers would spend over a second on Ray Serve, and each model's replica three
more on torch and transformers. Here that is done once, while Ray itself starts, and the workers share the memory.

Libraries read variables as they are imported. So a fork server serves only the workers whose `runtime_env` changes the
environment just as its own was changed, and its socket is named for those changes. Any other worker starts in
Ray's usual way.
"""

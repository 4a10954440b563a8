"""The HTTP API. Each dialect is a package that lowers its requests to `protocol.inputs`, and writes its own replies."""

"""One thin Ray Serve class for each stage.

Ray builds the application again for each new config, and the stages hear of it at different moments. So a request
carries its model key, a digest of the settings that give its token ids their meaning. The router prefers replicas with
that key, and any other refuses it with a `ModelChangedError`, on which ingress prepares the request again.
"""

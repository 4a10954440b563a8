"""From an `image_url` part to pixels, and to their place in a prompt."""

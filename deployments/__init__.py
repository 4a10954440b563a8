"""One thin Ray Serve class for each stage."""

"""The data that passes between the layers: neutral inputs, engine requests, chunks of output, and errors."""

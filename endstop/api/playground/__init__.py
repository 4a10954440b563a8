"""The page at `GET /`. Its files are in static/, and are served as they are."""

"""What each deployment does to a request. The stages know no API dialect, nor how they reach one another."""

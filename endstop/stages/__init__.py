"""What each deployment does to a request, free of how the stages reach one another."""

"""What both roles share: the link to the router, start-up and the main loop."""

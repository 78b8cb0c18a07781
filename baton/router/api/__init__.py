"""The HTTP and gRPC front doors, and the text layer that they share."""

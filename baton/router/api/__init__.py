"""The HTTP and gRPC servers, and the text layer that they share."""

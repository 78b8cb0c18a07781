"""gRPC stubs, written by proto/generate.py."""

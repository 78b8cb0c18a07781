"""One module per operation: a Triton kernel and its plain torch twin."""

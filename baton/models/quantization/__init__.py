"""Weight formats. A `QuantMethod` knows a format's checkpoint tensors, where they may be cut, and its kernels."""

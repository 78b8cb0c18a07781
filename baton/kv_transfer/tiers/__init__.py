"""Host memory and disk, which keep the blocks that the device's pools cannot."""

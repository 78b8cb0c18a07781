"""What the DeepSeek generations have in common."""

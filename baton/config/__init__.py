"""All settings: one typed tree, read from a YAML file and `--set` overrides."""

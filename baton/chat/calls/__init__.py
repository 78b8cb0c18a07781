"""Tool calls: the formats in which models write them, and how they are read and constrained."""

"""One model on several ranks: process groups, collectives, sharding plans, and how ranks start."""

"""A worker of several processes: how its ranks start, meet, keep in step and end."""

"""The front end, the prefix index, policies and each request's life cycle."""

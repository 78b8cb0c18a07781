"""Checks a running cluster from outside, as a client."""

"""Load for a server, and reports of how it fared."""

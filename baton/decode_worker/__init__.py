"""The generation role: match, admit, fetch, generate."""

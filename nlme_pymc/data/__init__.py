"""Event records: reading, checking, and the bundled studies."""

"""Private helpers that know no protocol: JSON, the memory budget, redaction and time."""

"""Networks and their maths. Nothing here knows of flags, processes or run folders."""

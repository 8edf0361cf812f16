"""From a command line to one connected job."""

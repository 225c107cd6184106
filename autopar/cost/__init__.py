"""Hardware, time and memory."""

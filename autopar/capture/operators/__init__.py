"""torch's operators that are captured as something else than themselves."""

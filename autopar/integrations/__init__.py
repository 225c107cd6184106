"""What autopar knows about other libraries."""

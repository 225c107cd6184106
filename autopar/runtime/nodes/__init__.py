"""What the sharded graph's nodes do when they run."""

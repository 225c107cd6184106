"""`autopar doctor`: the first thing to run on a new cluster."""

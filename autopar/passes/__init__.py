"""From a captured graph to the graph that one rank runs."""

"""The types that the compiler and the runtime share: graphs, layouts and sizes."""

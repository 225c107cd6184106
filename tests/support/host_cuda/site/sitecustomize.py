import host_cuda  # noqa: F401

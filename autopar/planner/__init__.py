"""Runs the compiler's stages. Nothing here touches a process group."""

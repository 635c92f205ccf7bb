"""The `jvtorch` command."""

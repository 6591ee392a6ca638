"""Checkpoints: runs that write their draws and state to disk, and can be resumed."""

"""Drives the native runtime on a device, through its agent."""

"""Inspecting and changing any kind of directory: what the commands and the dashboard share."""

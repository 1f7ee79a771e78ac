"""Readers of users' files. Each module is imported by name, so a program pays only for its own."""

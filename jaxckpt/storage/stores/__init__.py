"""Gives a local folder and a cloud bucket one interface: a `Store` of files with one writer."""

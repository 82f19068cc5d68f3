"""Manages the steps in a checkpoint folder: finds, checks, commits and rotates them."""

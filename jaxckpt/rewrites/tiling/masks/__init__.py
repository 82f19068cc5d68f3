"""Reads the scale, soft cap, biases and masks out of the program that makes attention's scores.

Knowing the mask lets hidden blocks be skipped, and lets a fused kernel be told what to hide.
"""

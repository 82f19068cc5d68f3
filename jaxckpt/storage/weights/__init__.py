"""Moves a model's weights from and to safetensors files, under another framework's names.

`importing` and `exporting` are the entry points. Both find the weights of a tree with `selection`,
and their places in the files with `renaming` and `layouts`. `reading` and `writing` handle files.
"""
